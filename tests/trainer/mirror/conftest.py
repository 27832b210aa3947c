import pytest

from tests.object_store import ObjectStore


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
