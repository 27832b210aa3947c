import pytest

from tests.object_store import ObjectStore
from tests.trainer.mirror.runs import train


@pytest.fixture(scope="package")
def first(tmp_path_factory):
    """It holds `out` and `mirror`, each with the steps 2 (the best), 4, 6 and 8. No test changes them."""
    folder = tmp_path_factory.mktemp("first")
    keep = ["--checkpoint.keep", 2, "--checkpoint.milestone", 4]
    train(folder / "out", "--steps", 8, *keep, "--mirror", f"file://{folder}/mirror")
    return folder


@pytest.fixture(scope="package")
def server():
    with ObjectStore() as server:
        yield server


@pytest.fixture
def store(server, monkeypatch):
    """The S3 server, with no fault. The processes that a test starts know no other."""
    server.reset()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    yield server
    server.reset()


@pytest.fixture
def url(store):
    return f"{store.new_bucket()}/runs/a"
