import importlib.util

import pytest
from huggingface_hub import constants

from loader_workers.store import base
from tests.web_stores import WebStores


@pytest.fixture
def stores(tmp_path, monkeypatch):
    """The mocks, which serve the files in `stores.folder`."""
    for name in "AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK":
        monkeypatch.setenv(name, "true")
    for name in "http_proxy", "https_proxy", "all_proxy", "no_proxy":
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)  # or the library asks the real Hub too
    monkeypatch.setattr(base, "_not_before", {})
    (tmp_path / "served").mkdir()
    with WebStores(tmp_path / "served") as mocks:
        yield mocks


@pytest.fixture(params=["http", "s3", "hf", "gs"])
def protocol(request):
    if request.param == "gs" and not importlib.util.find_spec("gcsfs"):
        pytest.skip("needs gcsfs")
    return request.param
