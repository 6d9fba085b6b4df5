import os

import pytest
from hypothesis import HealthCheck, settings

# The tests run side by side, and idle BLAS threads spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def one_core():
    """For tests that start thousands of threads: waking one on another core can take far longer."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = sorted(os.sched_getaffinity(0))
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    os.sched_setaffinity(0, [cores[worker % len(cores)]])
    yield
    os.sched_setaffinity(0, cores)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A slow or integration test that is skipped has checked nothing, so it fails."""
    report = yield
    if report.skipped and any(map(item.get_closest_marker, ["integration", "slow"])):
        report.outcome = "failed"
    return report
