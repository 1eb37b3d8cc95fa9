"""Runs one of the programs in jobs/, alone or under a private daemon."""

import json
import os
import re
import subprocess
import sys

from .trace import Trace

_PROFCTL = [sys.executable, "-m", "profd.cli.main"]
_ERROR_LINE = re.compile(r"\w*(Error|Exception)\b.*:|NCCL WARN|Fatal Python error")
_MAX_QUOTE = 240  # characters of a log's line in the report


def profctl_rows(*words):
    return json.loads(subprocess.check_output([*_PROFCTL, *words, "--format", "json"]))


class JobError(Exception):
    pass


class Job:
    """Its log, result and traces go to a folder of its own."""

    def __init__(self, folder, program, arguments, with_profd):
        folder.mkdir()
        self.label, self._traces = folder.name, folder / "traces"
        self._log, self._result = folder / "log.txt", folder / "result.json"
        command = [sys.executable, "-m", f"{__package__}.jobs.{program}", *map(str, arguments)]
        if with_profd:  # a setting of the daemon's makes `run` start one of its own
            setting = f"output_dir={self._traces}"
            command = [*_PROFCTL, "run", "--torch", "--set", setting, "--", *command]
        variables = os.environ | {"GPU_KIT_RESULT": str(self._result)}
        with open(self._log, "w") as log:
            self._process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)

    def _log_lines(self):
        return self._log.read_text(errors="replace").splitlines()

    def wait(self):
        return self._process.wait()

    def result(self):
        """Waits for the job, and raises JobError if it failed."""
        if code := self.wait():
            lines = self._log_lines()
            cause = next(filter(_ERROR_LINE.search, lines), lines[-1] if lines else "no output")
            raise JobError(f"job {self.label} exited with code {code}: {cause[:_MAX_QUOTE]}")
        return json.loads(self._result.read_text())

    def warnings(self):
        """The daemon's log lines about features of `--torch` that failed."""
        pattern = re.compile("with PyTorch|--torch needs")
        return [line[:_MAX_QUOTE] for line in self._log_lines() if pattern.search(line)]

    def trace(self):
        if not (paths := sorted(self._traces.rglob("*.json.gz"))):
            raise JobError(f"profd wrote no trace of job {self.label}")
        return Trace(paths)

    def findings(self):
        findings = profctl_rows("advise", self._traces)
        self._log.with_name("findings.json").write_text(json.dumps(findings))
        return findings
