"""The requests that the mirror makes of S3."""

import os
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from loader_workers.store import s3
from tests import harness
from tests.object_store import STALL
from tests.trainer.mirror.runs import train
from trainer.mirror.download import open_checkpoint
from trainer.mirror.folder import MirrorFolder

PART_BYTES = 5 << 20
"""The smallest that S3 takes."""


def upload(words):
    """In a process of its own, since fsspec reads the environment once, and starts a thread."""
    s3.PART_BYTES = PART_BYTES
    MirrorFolder(words[0], lambda: None).upload(Path(words[1]), "a/state.bin")


@pytest.fixture
def large(tmp_path):
    (file := tmp_path / "large").write_bytes(os.urandom(2 * PART_BYTES + 1))
    return file


def test_a_part_that_fails_three_times_is_the_only_one_sent_again(store, url, large):
    errors = [500, 503, 500]
    store.rule = lambda request: errors.pop() if "partNumber=2" in request.path and errors else None
    harness.Started(f"{__name__}:upload", [url, large]).finish(check=True)
    assert store.read(f"{url}/checkpoints/a/state.bin") == large.read_bytes()
    assert not errors and sum("partNumber" in request.path for request in store.requests) == 3


def test_the_next_start_deletes_the_parts_of_an_upload_that_was_killed(store, url, large, tmp_path):
    def unfinished():
        return store.read(f"{url.removesuffix('/runs/a')}?uploads").count(b"<UploadId>")

    store.rule = lambda request: STALL if "partNumber=2" in request.path else None
    killed = harness.Started(f"{__name__}:upload", [url, large])
    harness.wait_until(unfinished)
    killed.end()
    train(tmp_path / "out", "--steps", 1, "--mirror", url)
    assert not unfinished()


def test_it_lists_only_whole_folders_under_its_url_as_s3_express_demands(store, url, tmp_path):
    def express(request):
        query = parse_qs(urlsplit(request.path).query, keep_blank_values=True)
        if "list-type" in query or ("uploads" in query and request.method == "GET"):
            prefix = query.get("prefix", [""])[0]
            is_allowed = prefix.startswith("runs/a/") and prefix.endswith("/")
            return None if is_allowed and query.get("delimiter", ["/"]) == ["/"] else 400

    store.rule = express
    train(tmp_path / "lost", "--steps", 2, "--mirror", url)
    assert "resuming at step 2" in train(tmp_path / "new", "--steps", 4, "--mirror", url)


def test_a_download_that_fails_is_tried_again(store, first):
    url, errors = store.upload(first / "mirror"), [500] * 2  # botocore itself tries twice
    store.rule = lambda request: errors.pop() if "state.bin" in request.path and errors else None
    with open_checkpoint(url) as checkpoint:
        assert checkpoint.step == 2 and not errors
