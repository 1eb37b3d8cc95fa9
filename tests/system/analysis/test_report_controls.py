"""What a reader does with a report, in a real browser, on jobs whose times are known."""

import re

import pytest

from profd.stacks import Frame, Source
from tests.support.analysis import call_profctl
from tests.support.browser import open_page
from tests.support.built_job import WAITING, BuiltJob, stack
from tests.support.built_server import BuiltServer
from tests.support.recording import MS, program

pytestmark = pytest.mark.xdist_group("report controls")


@pytest.fixture(scope="module")
def browser():
    with open_page() as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        yield page, errors


@pytest.fixture
def job(tmp_path):
    return BuiltJob(tmp_path / "job")


@pytest.fixture
def show(host, job, browser):
    """Returns a function that opens the job's report."""
    page, errors = browser

    def show(*options):
        job.load()
        call_profctl(host, "report", job.recording.root, *options, "-o", "report.html")
        page.goto((host.root / "report.html").as_uri())
        return page

    yield show
    assert errors == []


@pytest.fixture
def slowed(job, show):
    """From step 300 of 600, each has 20 ms more in `log`."""
    trainer = job.start()
    trainer.run(300)
    trainer.run(300, lambda _: trainer.work("log", "range", 20, stack(line=4), WAITING))
    return show()


def key_of(page, title):
    """The figures that a plot shows for the cursor's time, by their labels."""
    entries = page.get_by_role("figure", name=title).locator("li").all_inner_texts()
    return {label: value for label, _, value in (each.partition(": ") for each in entries)}


def ms(text):
    return float(text.removesuffix(" ms"))


def point_at(page, share, title="Time of steps"):
    plot = page.get_by_role("figure", name=title).locator(".u-over")
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    page.mouse.move(box["x"] + share * box["width"], box["y"] + box["height"] / 2)


def windows(page):
    return page.evaluate("timelines[0].plots.map(u => [u.scales.x.min, u.scales.x.max])")


def test_the_top_has_the_pace_and_the_phases(slowed):
    assert re.search(r"median after warm-up; .* 600 steps", slowed.locator(".figures").inner_text())
    phases = slowed.get_by_label("Where its time went").locator("li").all_inner_texts()
    assert phases == ["backward 40%", "forward 32%", "other 20%", "optimizer 8%"]


def test_a_finding_has_its_cost_its_bad_and_good_steps_and_its_line(slowed):
    assert slowed.locator(".cost").inner_text() == "It cost 6.0 s"
    cells = slowed.locator(".comparison > span").all_inner_texts()
    assert cells[::2] == ["Afterwards", "Before"]
    assert list(map(ms, cells[1::2])) == pytest.approx([60, 40], rel=0.02)
    assert "# in the loop" in slowed.locator(".excerpt .named").inner_text()


def test_pointing_at_one_plot_gives_the_figures_of_all_at_that_time(slowed):
    point_at(slowed, 0.2)
    assert ms(key_of(slowed, "Time of steps")["backward"]) == pytest.approx(20, rel=0.05)
    assert key_of(slowed, "CPU of each")["train.py (pid 100)"].startswith("100")
    point_at(slowed, 0.8)
    assert ms(key_of(slowed, "Time of steps")["other"]) == pytest.approx(20, rel=0.05)
    assert key_of(slowed, "CPU of each")["train.py (pid 100)"].startswith("6")


def test_dragging_zooms_every_plot(slowed):
    point_at(slowed, 0.5)
    slowed.mouse.down()
    point_at(slowed, 0.75)
    slowed.mouse.up()
    assert windows(slowed) == [pytest.approx([15, 22.5], abs=0.2)] * 3
    slowed.get_by_role("button", name="Whole time").click()
    assert windows(slowed) == [pytest.approx([0, 30], abs=0.2)] * 3


def test_the_keyboard_moves_the_cursor_and_zooms(slowed):
    slowed.get_by_role("figure", name="Time of steps").focus()
    slowed.keyboard.press("ArrowRight")
    assert ms(key_of(slowed, "Time of steps")["other"]) == pytest.approx(20, rel=0.05)
    slowed.keyboard.press("+")
    assert [end - start for start, end in windows(slowed)] == pytest.approx([15] * 3, abs=0.1)


def test_a_slow_step_can_be_shown_on_the_timeline_and_its_command_copied(job, show):
    trainer = job.start()
    trainer.run(600, lambda n: trainer.spend(2000 * (n == 300), stack("upload"), WAITING))
    page = show()
    assert page.evaluate("timelines[0].plots[0].scales.y.max") < 0.1  # the others stay readable
    page.get_by_role("button", name="Show on the timeline").click()
    assert windows(page)[0] == pytest.approx([10.7, 15.3], abs=0.3)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.locator(".finding .copy").click()
    page.get_by_text("Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()").startswith("profctl view ")


def test_sorting_keeps_each_layer_under_its_model(slowed):
    def names():
        return slowed.locator(".scopes td.name").all_inner_texts()

    slowed.get_by_role("button", name="Name", exact=True).click()
    layers = [f"Net.{number}" for number in range(4)]
    assert names() == ["backward", "log", "Net", *layers, "SGD.step", "step"]
    slowed.get_by_role("button", name="Count").click()
    assert names()[-1] == "log"
    slowed.get_by_role("button", name="Count").click()
    assert names()[0] == "log"


def test_the_flame_graph_is_searched_and_walked_by_keyboard(slowed):
    slowed.get_by_role("searchbox").fill("LAYER")
    assert slowed.locator(".flames .match").count() == 4
    share = re.search(r"([\d.]+)% of all", slowed.locator("output").inner_text())[1]
    assert float(share) == pytest.approx(32, abs=6)
    slowed.locator(".flames [tabindex='0']").focus()
    for key in "ArrowDown", "ArrowDown", "Enter":
        slowed.keyboard.press(key)
    assert slowed.locator(".flames button").all_inner_texts()[1:] == [
        "main (train.py)",
        "backward (__init__.py)",
    ]


def test_idle_threads_are_hidden_until_they_are_asked_for(job, show):
    (trainer := job.start()).run(100)
    idle = job.recording.samples[0][1]._replace(tid=7, state=WAITING, stack=stack("heartbeat"))
    job.recording.samples += [
        (trainer.process, idle._replace(at=n * 50 * MS)) for n in range(2, 60)
    ]
    page = show()
    assert page.locator(".flames button", has_text="heartbeat").count() == 0
    page.get_by_label("Show idle threads").check()
    assert page.locator(".flames button", has_text="heartbeat").count() == 1


def test_a_change_of_pace_that_is_no_finding_is_still_mentioned(job, show):
    trainer = job.start()
    trainer.run(300)
    trainer.run(300, slower=1.3)
    text = show().locator(".finding").inner_text()
    assert "There is no finding. At worst its steps took 30% longer" in text


def test_a_server_has_the_percentiles_of_each_route(job, show):
    server = BuiltServer(job)
    server.steady(0, 30, method="GET", route="/items/{id}")
    server.steady(30, 60, ms=90, method="GET", route="/items/{id}")
    server.steady(0.003, 60, rate=20, ms=5, method="POST", route="/<b>user")
    server.steady(0.007, 60, rate=5, ms=1, method="GET", route="/health")
    server.request(5, 3, method="POST", route="/<b>user", status=500)
    page = show()
    assert page.get_by_role("figure", name="Latency of").count() == 2
    assert page.get_by_role("figure", name="/<b>user: 1,200 requests, 1 failed").count() == 1
    for share, items_ms in (0.25, 20.6), (0.75, 92.7):
        point_at(page, share, "GET /items/{id}")
        assert ms(key_of(page, "GET /items/{id}")["p50"]) == pytest.approx(items_ms, rel=0.02)
        assert ms(key_of(page, "POST /<b>user")["p99"]) == pytest.approx(5.3, rel=0.02)


def test_several_jobs_get_an_index_and_their_source_once(job, show):
    for number in range(7):
        trainer = job.start()
        trainer.process = program(100 + number, job=f"run{number}")
        stall_ms = 3000 * (number == 0)
        trainer.run(40 + 50 * number, lambda n, t=trainer, ms=stall_ms: t.spend(ms * (n == 20)))
    page = show()
    assert page.locator("#index tbody tr").count() == 7
    assert "Slow step" in page.locator("#index tr", has_text="run0").inner_text()
    titles = page.locator(".job h2").all_inner_texts()
    assert [each.split()[1] for each in titles] == ["run0", "run6", "run5", "run4", "run3"]
    assert page.locator(".listing").count() == 1


def test_a_window_is_not_taken_for_the_whole_job(job, show):
    (trainer := job.start()).run(300)
    trainer.exit(code=0)
    start = show().evaluate("timelines[0].data.start")
    page = show("--since", f"{start + 2:.3f}", "--until", f"{start + 7:.3f}")
    assert page.locator(".outcome").inner_text() == "running then"
    assert page.locator(".figures div").first.inner_text().startswith("Part shown\n5.0 s")


def test_files_that_took_the_same_time_are_listed_with_callers_first(job, show):
    files = [f"/job/part{n}.py" for n in range(6)]
    nested = stack(*(Frame("call", file, 1, Source(f"call()  # {file}\n")) for file in files))
    trainer = job.start()
    trainer.run(20, lambda _: trainer.work("log", "range", 50, nested))
    assert show().locator(".listing summary code").all_inner_texts() == ["/job/train.py", *files]
