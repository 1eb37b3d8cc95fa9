import pytest

from tests.support.built_job import BuiltJob


@pytest.fixture
def job(tmp_path):
    return BuiltJob(tmp_path / "job")
