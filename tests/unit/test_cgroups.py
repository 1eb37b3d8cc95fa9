"""A process's cgroups are found and read under v1, v2 and both, in copies of their files."""

import pytest

from profd.sources.cgroups import MemoryUse, cpu_cgroup_of, memory_cgroup_of

V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def cgroup_in(tmp_path):
    """Writes /proc and the cgroup files, and finds the cgroup of process 7."""

    def find(membership, mounts, files, cgroup_of=memory_cgroup_of):
        mountinfo = "".join(f"1 2 0:3 {line}\n" for line in mounts).replace("TOP", str(tmp_path))
        for name, text in {"7/cgroup": membership, "self/mountinfo": mountinfo, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}")
        return cgroup_of(7, tmp_path)

    return find


def test_v2_has_the_limit_and_peak_of_the_tightest_ancestor(cgroup_in):
    cgroup = cgroup_in(
        "0::/job/step/task\n",
        ["/ TOP/v2 rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"],
        {
            "v2/job/memory.max": "2000\n",
            "v2/job/step/memory.max": "1000\n",
            "v2/job/step/memory.peak": "999\n",
            "v2/job/step/task/memory.max": "max\n",
            "v2/job/step/task/memory.peak": "600\n",
            "v2/job/step/task/memory.events": "low 0\nmax 9\noom 4\noom_kill 2\noom_group_kill 0\n",
        },
    )
    assert cgroup.tightest_limit() == MemoryUse(1000, 999)
    assert cgroup.oom_kills() == 2


def test_v2_before_linux_5_19_has_no_peak(cgroup_in):
    cgroup = cgroup_in("0::/\n", ["/ TOP/v2 rw - cgroup2 cgroup rw"], {"v2/memory.max": 5})
    assert cgroup.tightest_limit() == MemoryUse(5, None)


def test_v1_wins_where_both_are_mounted(cgroup_in):
    cgroup = cgroup_in(
        "4:memory:/a\n1:cpu:/\n0::/a\n",
        [
            "/ TOP/v2 rw - cgroup2 cgroup2 rw",
            "/ TOP/cpu rw - cgroup cgroup rw,cpu",
            "/ TOP/v1 rw - cgroup cgroup rw,memory",
        ],
        {
            "v1/a/memory.limit_in_bytes": V1_UNLIMITED,
            "v1/a/memory.max_usage_in_bytes": 70,
            "v1/a/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n",
        },
    )
    assert cgroup.tightest_limit() == MemoryUse(None, 70)
    assert cgroup.oom_kills() == 3


def test_a_container_has_only_its_own_cgroup_mounted(cgroup_in):
    mounts = ["/docker/abc TOP/v1 ro - cgroup cgroup rw,memory"]
    cgroup = cgroup_in("4:memory:/docker/abc\n", mounts, {"v1/memory.limit_in_bytes": 8})
    assert cgroup.tightest_limit().limit == 8
    assert cgroup.oom_kills() is None


def test_a_cgroup_outside_our_namespace_is_not_guessed_at(cgroup_in):
    assert cgroup_in("0::/../other\n", ["/ TOP/v2 rw - cgroup2 cgroup rw"], {}) is None


def test_v2_has_the_quota_and_throttling_of_the_tightest_ancestor(cgroup_in):
    files = {
        "v2/job/cpu.max": "400000 100000\n",
        "v2/job/step/cpu.max": "25000 50000\n",
        "v2/job/step/cpu.stat": "usage_usec 9\nnr_periods 40\nnr_throttled 30\nthrottled_usec 7\n",
        "v2/job/step/task/cpu.max": "max 100000\n",
        "v2/job/step/task/cpu.stat": "usage_usec 9\nnr_periods 0\nnr_throttled 0\n",
    }
    mounts = ["/ TOP/v2 rw - cgroup2 cgroup2 rw"]
    quota = cgroup_in("0::/job/step/task\n", mounts, files, cpu_cgroup_of).tightest_quota()
    assert (quota.cores, quota.periods()) == (0.5, (40, 30))


@pytest.mark.parametrize(("microseconds", "cores"), [(150000, 1.5), (-1, None)])
def test_v1_has_the_quota_of_the_cpu_controller(cgroup_in, microseconds, cores):
    mounts = [
        "/ TOP/set rw - cgroup cgroup rw,cpuset",
        "/ TOP/v1 rw - cgroup cgroup rw,cpu,cpuacct",
    ]
    files = {"v1/a/cpu.cfs_quota_us": microseconds, "v1/a/cpu.cfs_period_us": 100000}
    cgroup = cgroup_in("3:cpu,cpuacct:/a\n2:cpuset:/b\n0::/\n", mounts, files, cpu_cgroup_of)
    quota = cgroup.tightest_quota()
    assert (quota and quota.cores) == cores
