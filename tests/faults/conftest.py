import functools
from contextlib import closing

import pytest

from tests.faults.injector import FaultInjector
from tests.harness import weights


@pytest.fixture
def injector(tmp_path):
    with closing(FaultInjector(tmp_path)) as injector:
        yield injector


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The weights of a run with these options that meets no fault, and builds its batches itself."""

    @functools.cache
    def train(*words, ranks=1):
        with closing(FaultInjector(tmp_path_factory.mktemp("undisturbed"))) as injector:
            injector.train("--loaders.local", 0, *words, ranks=ranks)
            return weights(injector.out)

    return train
