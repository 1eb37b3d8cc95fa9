"""Records a job as a user would: under `profctl run`, with a private daemon.

The job's folder keeps the daemon's `traces`, the job's `output.txt`, and how it went in `run.json`.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import psutil

from profd import identity
from tests.scorecard import cgroups
from tests.scorecard.cgroups import Unavailable
from tests.scorecard.job import PROGRAMS, RECORDINGS, Job
from tests.simgpu.machine import Machine
from tests.simgpu.plans import PLANS
from tests.support import nvml
from tests.support.host import files_under
from tests.support.paths import CHECKOUT

_BIN = Path(sys.executable).parent
_TIMEOUT_S = 180  # for any job; the longest plans to take 80 s
_POLL_S = 0.25
_FOREIGN_VARIABLES = ("PROFD_", "XDG_", "NVTX_", *identity.RANK_VARIABLES, *identity.JOB_VARIABLES)


@dataclass(frozen=True)
class Run:
    """How a job's run went, whatever `advise` makes of it."""

    seconds: float = 0
    skipped: str = ""  # why it could not run here
    failure: str = ""  # how it did not go as planned

    @classmethod
    def kept(cls, job: Job) -> "Run":
        path = job.folder / "run.json"
        return cls(**json.loads(path.read_text())) if path.exists() else cls(failure="never run")


def measurements(job: Job) -> dict[str, float]:
    """Returns the figures that the job printed as `measured NAME VALUE`."""
    output = (job.folder / "output.txt").read_text(errors="replace")
    return {name: float(value) for name, value in re.findall(r"(?m)^measured (\w+) (.+)", output)}


def advise(job: Job) -> list[dict]:
    """Returns what `profctl advise` finds in the job's recording."""
    command = [_BIN / "profctl", "advise", "--format", "json", job.folder / "traces"]
    done = subprocess.run(
        command, env=_environment(job), capture_output=True, text=True, timeout=_TIMEOUT_S
    )
    if done.returncode:
        raise RuntimeError(done.stderr.strip())
    return json.loads(done.stdout)


class Recorder:
    """Records jobs, from any number of threads."""

    def __init__(self, cuda_venv: Path) -> None:
        self._cuda_bin = cuda_venv.absolute() / "bin"
        self._cancelled = threading.Event()

    def cancel(self) -> None:
        """Ends the jobs that are running."""
        self._cancelled.set()

    def record(self, job: Job) -> Run:
        shutil.rmtree(job.folder, ignore_errors=True)
        (job.folder / "work").mkdir(parents=True)
        start = time.monotonic()
        try:
            failure = self._simulate(job) if job.gpu == "simulator" else self._run_program(job)
            run = Run(time.monotonic() - start, failure=failure)
        except Unavailable as reason:
            run = Run(skipped=str(reason))
        shutil.rmtree(job.folder / "work")  # checkpoints can be large
        (job.folder / "run.json").write_text(json.dumps(asdict(run)))
        return run

    def _run_program(self, job: Job) -> str:
        command = [sys.executable, PROGRAMS / f"{job.name}.py"]
        if job.ranks > 1:
            command[0] = f"--nproc-per-node={job.ranks}"
            command[:0] = _BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1"
        variables = {"PROFD_GPU_PERIOD": "0"}  # a real GPU of this machine is not the job's
        if job.gpu == "standin":
            driver = nvml.Driver(nvml.build(job.folder / "work"), job.folder / "work/nvml.script")
            variables = driver.environment
        with contextlib.ExitStack() as limits:
            if job.cpu_quota:
                command[:0] = limits.enter_context(cgroups.cpu_quota(job.name, job.cpu_quota))
            if job.memory_limit:
                command[:0] = limits.enter_context(cgroups.memory_limit(job.name, job.memory_limit))
            return self._profctl_run(job, _BIN, command, variables)

    def _simulate(self, job: Job) -> str:
        plan = job.name.removesuffix("_without_torch")
        machine = Machine(self._simulator, job.folder / "work/state.gpu", PLANS[plan].ranks)
        command = [
            *("env", f"LD_PRELOAD={machine.environment['LD_PRELOAD']}"),
            *(self._cuda_bin / "python", CHECKOUT / "tests/simgpu/launch.py", plan),
        ]
        failure = self._profctl_run(job, self._cuda_bin, command, machine.nvml_environment)
        if failure:
            return failure
        truth = machine.truth()[0]
        with (job.folder / "output.txt").open("a") as output:
            for activity in "compute", "transfer", "wait", "idle":
                print("measured", activity, getattr(truth, activity) / truth.seconds, file=output)
        return ""

    @cached_property
    def _simulator(self) -> Path:
        python, folder = self._cuda_bin / "python", RECORDINGS / "simulator"
        if not python.exists():
            raise Unavailable(f"there is no {python}; see --cuda-venv")
        subprocess.run([python, "-m", "tests.simgpu.build", folder], cwd=CHECKOUT, check=True)
        return folder

    def _profctl_run(self, job: Job, bin_folder: Path, command: list, variables: dict) -> str:
        """Returns how the run differed from the plan, if it did. It leaves no process behind."""
        # A setting of the daemon's, such as this one, gets the command a private daemon.
        flags = [f"--set=output_dir={job.folder / 'traces'}", *["--torch"] * job.torch]
        flags += ["--asgi"] * job.asgi
        flags += ["--set=watch=false"]  # a dozen daemons' watchers would starve the jobs
        with (
            (job.folder / "output.txt").open("w") as output,
            # Not in the job's folder, whose path may be too long for a socket.
            tempfile.TemporaryDirectory(prefix="scorecard-", dir="/tmp") as temporary,
        ):
            process = psutil.Popen(
                [bin_folder / "profctl", "run", *flags, "--", *command],
                cwd=job.folder / "work",
                env=_environment(job) | variables | {"TMPDIR": temporary},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            family = {process}
            try:
                return self._watch(job, process, family)
            finally:
                _kill(family)

    def _watch(self, job: Job, process: psutil.Popen, family: set[psutil.Process]) -> str:
        """Waits for the job, ends a planned hang, and adds its processes to `family`."""
        deadline = time.monotonic() + _TIMEOUT_S
        text, hang_s = job.stop_after or (None, None)
        stop_at = None
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                family.update(process.children(recursive=True))
            now = time.monotonic()
            if now > deadline:
                return f"it was still running after {_TIMEOUT_S} s"
            if text and text.encode() in (job.folder / "output.txt").read_bytes():
                text, stop_at = None, now + hang_s
            if stop_at and now > stop_at:
                os.killpg(process.pid, signal.SIGTERM)  # as a scheduler does at its time limit
                stop_at = None
            if self._cancelled.wait(_POLL_S):
                return "it was cancelled"
        if process.returncode != job.exit_code:
            return f"it exited with {process.returncode}, not {job.exit_code}"
        if not files_under(job.folder / "traces", "*.json*"):
            return "it left no trace"
        return ""


def _kill(processes: set[psutil.Process]) -> None:
    """Kills those that are left. psutil makes sure that no pid has passed to another process."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=2)


def _environment(job: Job) -> dict[str, str]:
    """Keeps the job from the user's daemon, settings and caches, and from the network."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN_VARIABLES)}
    return inherited | {
        "PROFD_SOCKET": "/dev/null/profd.sock",  # no socket can have this path
        "XDG_CONFIG_HOME": str(job.folder / "config"),
        "XDG_CACHE_HOME": str(job.folder / "cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(job.folder / "work/inductor"),
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "JAX_PLATFORMS": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }
