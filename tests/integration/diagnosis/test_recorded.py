"""Stored summaries of real jobs get the scorecard's answers, with no traces."""

import pytest

import profd
from tests.scorecard.store import STORED_JOBS, summary_of


@pytest.mark.parametrize("job", STORED_JOBS, ids=lambda job: job.label)
def test_it_gets_the_right_cause_first_or_no_finding(job):
    findings = profd.load(summary_of(job)).advise()
    if job.answers:
        assert findings
        assert min(list(each.mismatches(findings[0], job.name, {})) for each in job.answers) == []
    else:
        assert findings == []


def test_the_models_work_within_lightnings_optimizer_is_not_the_optimizers():
    (job,) = (each for each in STORED_JOBS if each.name == "healthy_lightning")
    shares = {row["name"]: row["share"] for row in profd.load(summary_of(job)).stats("phase")}
    assert min(shares[phase] for phase in ("forward", "backward", "optimizer", "evaluation")) > 0.02
