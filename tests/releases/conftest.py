import pytest

from tests.releases.trees import check_out


@pytest.fixture(scope="session")
def trees(tmp_path_factory):
    return check_out(tmp_path_factory.mktemp("releases"))
