"""`profctl report`, in a real browser."""

import re
import sys
from contextlib import closing

import pytest

from tests.support.analysis import call_profctl
from tests.support.browser import open_page
from tests.support.host import Host, until
from tests.support.nvml import Driver
from tests.support.torch_trace import TorchTrace

pytestmark = pytest.mark.xdist_group("report")

HOSTILE = "</script><img src=x onerror=alert(1)>\"'{{7*7}}"


@pytest.fixture(scope="module")
def host(standin):
    """It has GPUs, and has recorded a job whose id, range and exception are all HOSTILE."""
    with closing(Host()) as host:
        driver = Driver(standin, host.root / "nvml.script")
        daemon = host.daemon(env=driver.environment, gpu_period="50ms", sample_rate=99)
        until(lambda: daemon.status()["gpus"])
        host.start("analysis/report_subject", HOSTILE, env={"PROFD_JOB": HOSTILE}).communicate()
        assert host.profctl("report", "-o", "report.html").stdout == "report.html\n"
        daemon.stop()
        yield host


@pytest.fixture(scope="module")
def opened(host):
    """The report's page, and a list of all its requests, dialogs, errors and console messages."""
    with open_page() as page:
        events = []
        for kind in "request", "dialog", "pageerror", "console":
            page.on(kind, lambda event: events.append(event))
        page.goto((host.root / "report.html").as_uri())
        yield page, events


@pytest.fixture
def page(opened):
    """The report's page. Whatever the test does, its only event must be its own request."""
    page, events = opened
    yield page
    assert len(events) == 1, events


def test_it_has_every_section(page):
    assert page.locator("h2").all_inner_texts() == [f"Job {HOSTILE} failed", "Source"]
    sections = ["Findings", "Timeline", "Ranges and layers", "Flame graph"]
    assert page.locator("h3").all_inner_texts() == sections


def test_it_shows_the_findings(page):
    crash, slow_step = page.locator(".finding").all_inner_texts()
    assert f"ValueError: {HOSTILE}" in crash
    assert "Step 8" in slow_step


def test_names_and_source_are_not_taken_for_html(page):
    assert page.locator("img").count() == 0
    assert "hot" not in page.locator("b").all_inner_texts()


def test_it_plots_each_gpu(page):
    utilization = page.get_by_role("figure", name="GPU utilization")
    assert utilization.locator("li").all_inner_texts() == ["GPU 0", "GPU 1"]


def test_a_click_expands_a_scope(page):
    deepest = page.locator(".scopes tr", has_text="block.mlp.fc")
    assert not deepest.is_visible()
    page.locator(".scopes [aria-expanded=false]").click()
    assert deepest.is_visible()


def test_a_click_zooms_the_flame_graph(page):
    frame = page.locator(".flames button", has_text="crunch").first
    frame.click()
    assert frame.bounding_box()["width"] == page.locator(".flames").evaluate("e => e.clientWidth")


def test_a_crash_shows_its_line_among_its_neighbours(page):
    assert "raise ValueError" in page.locator(".crash .excerpt .named").inner_text()
    assert page.locator(".crash .excerpt tr").count() >= 3


def test_a_hot_line_of_source_has_its_time(page):
    line = page.locator(".source:not(.excerpt) tr", has_text="<b>hot</b>")
    assert re.match(r"\d.* m?s", line.inner_text())


def test_each_job_shows_the_version_of_a_file_that_it_ran():
    with closing(Host()) as host:
        host.daemon()
        for version in "A", "B":
            (host.root / "edited.py").write_text(f"raise KeyError('version {version}')\n")
            command = "run", "--", sys.executable, "edited.py"
            host.profctl(*command, env={"PROFD_JOB": version}, code=1)
        host.profctl("report", "-o", "report.html")
        sections = (host.root / "report.html").read_text().split('class="job"')[1:]
    for section in sections:
        job = re.search(r"<h2>Job (\w)", section)[1]
        assert re.search(r'<tr class="named">.*version (\w)', section)[1] == job
    assert len(sections) == 2


def test_source_can_be_left_out(host):
    call_profctl(host, "report", "--no-source", "-o", "bare.html")
    assert "time.process_time()" in (host.root / "report.html").read_text()
    assert "time.process_time()" not in (host.root / "bare.html").read_text()


def test_it_shows_how_each_gpu_spent_its_time(host):
    def step(trace):
        trace.layers(500)
        trace.item()
        trace.work("logging", 20_000)

    TorchTrace().steps(step).save(host.root / "torch.json")
    host.profctl("report", "torch.json", "-o", "torch.html")
    text = (host.root / "torch.html").read_text()
    assert re.search(r"GPU 0 of .*<td>80.0 ms</td><td>0.* ms</td><td>60.\d ms", text)
    assert "aten::op3" in text.partition('id="kernels"')[2]
