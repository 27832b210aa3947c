import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import harness

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports many libraries, whose objects the garbage collector would visit again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_make_parametrize_id(val, argname):
    # Files such as gzip's hold the time, and the parallel workers must agree on every test's name.
    return argname if isinstance(val, bytes) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.device_count():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _end_what_the_test_started():
    before = len(harness.running)
    yield
    while len(harness.running) > before:
        harness.running.pop().end()


def pytest_sessionfinish():
    while harness.running:
        harness.running.pop().end()
