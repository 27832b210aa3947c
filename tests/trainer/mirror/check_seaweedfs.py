"""The mirror on a second S3 server, which checks signatures and permissions. It runs outside CI.

micromamba create --prefix DIR --channel conda-forge seaweedfs
PATH=DIR/bin:$PATH pytest tests/trainer/mirror/check_seaweedfs.py
"""

import json
import shutil
import subprocess
from contextlib import suppress

import boto3
import pytest
from botocore.exceptions import BotoCoreError, ClientError
from torch import nn

from tests import harness
from tests.cluster.programs import eventually, program
from tests.jobs.editable import JOB, saved_steps
from tests.network import Network, enter
from tests.trainer.mirror.runs import steps_in

ENDPOINT = "http://127.0.0.1:8333"
ACTIONS = {"writer": ["Admin", "Read", "List", "Write"], "reader": ["Read", "List"]}


def large(lr):
    """Its checkpoints' files go in several parts."""
    layers = lambda: nn.Sequential(nn.Linear(4, 3000), nn.Linear(3000, 3000), nn.Linear(3000, 4))  # noqa: E731
    return {"model": layers, "defaults": {"checkpoint.every": 2}}


def inside(words):
    from trainer.main import main

    enter(words[0], ["net"])
    return main(words[1:])


class Seaweed:
    """It runs in a network namespace, and so do its clients."""

    def __init__(self, host):
        self._host = host
        keys = {"aws_access_key_id": "writer", "aws_secret_access_key": "writer-secret"}
        self._client = boto3.client("s3", endpoint_url=ENDPOINT, region_name="us-east-1", **keys)

    def ask(self, method, **arguments):
        return self._host.call(lambda: getattr(self._client, method)(Bucket="runs", **arguments))

    def steps(self, name):
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket="runs", Prefix=f"{name}/")
        return steps_in(self._host.call(lambda: sorted(filter(None, pages.search("Contents[].Key")))))

    def unfinished(self, name):
        return self.ask("list_multipart_uploads", Prefix=f"{name}/").get("Uploads")

    def start(self, out, name, *words, user="writer", **env):
        env |= {
            "AWS_ENDPOINT_URL": ENDPOINT,
            "FSSPEC_S3_ENDPOINT_URL": ENDPOINT,
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        env |= {"AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": f"{user}-secret"}
        env |= {"AWS_EC2_METADATA_DISABLED": "true"}
        words = [self._host.pid, JOB, "--out", out, "--mirror", f"s3://runs/{name}", *words]
        return harness.Started(f"{__name__}:inside", words, env=env)


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seaweed")
    identities = [
        {
            "name": name,
            "credentials": [{"accessKey": name, "secretKey": f"{name}-secret"}],
            "actions": actions,
        }
        for name, actions in ACTIONS.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    with Network() as network:
        host = network.add("store")
        options = ["-ip=127.0.0.1", f"-dir={folder}", "-master.volumeSizeLimitMB=512", "-volume.max=32"]
        options += ["-s3", f"-s3.config={folder}/s3.json"]
        host.start(program("weed"), "server", *options, cwd=folder, stderr=subprocess.DEVNULL)
        server = Seaweed(host)

        def has_bucket():
            with suppress(BotoCoreError, ClientError):
                return server.ask("create_bucket")

        eventually(has_bucket)
        yield server


def test_a_kill_in_a_multipart_upload_and_a_lost_folder_change_no_bit(seaweed, tmp_path):
    out, edit = tmp_path / "out", {"EDIT": f"{__name__}:large"}
    harness.train(JOB, "--out", tmp_path / "unbroken", "--steps", 12, env=edit)
    seaweed.start(out, "a", "--steps", 4, **edit).finish(check=True)
    run = seaweed.start(out, "a", "--steps", 12, **edit)
    harness.wait_until(lambda: seaweed.unfinished("a"))
    run.end()
    shutil.rmtree(out)
    assert "from s3://runs/a" in seaweed.start(out, "a", "--steps", 12, **edit).finish(check=True).output
    assert harness.same_weights(out, tmp_path / "unbroken")
    assert seaweed.steps("a") == saved_steps(out) == [8, 10, 12] and not seaweed.unfinished("a")


def test_a_key_that_only_reads_never_gives_the_status_0(seaweed, tmp_path):
    result = seaweed.start(tmp_path, "b", "--steps", 1, user="reader").finish()
    assert result.code == 1 and "cannot write to the mirror s3://runs/b: access was refused" in result.output
    seaweed.start(tmp_path, "b", "--steps", 1).finish(check=True)
    result = seaweed.start(tmp_path, "b", "--steps", 2, "--mirror_wait_seconds", 2, user="reader").finish()
    assert result.code == 1 and "NOT IN THE MIRROR" in result.output and seaweed.steps("b") == [1]


def test_of_two_new_runs_on_one_mirror_at_most_one_gives_the_status_0(seaweed, tmp_path):
    runs = [seaweed.start(tmp_path / str(seed), "c", "--steps", 2, "--seed", seed) for seed in (0, 1)]
    (seed,) = [seed for seed, run in enumerate(runs) if run.finish().code == 0]
    seaweed.start(tmp_path / "restored", "c", "--seed", seed).finish(check=True)
    assert harness.same_weights(tmp_path / "restored", tmp_path / str(seed))


def test_it_catches_up_on_more_milestones_than_one_listing_holds(seaweed, tmp_path):
    harness.train(JOB, "--out", tmp_path / "out", "--steps", 300, "--checkpoint.milestone", 1)
    seaweed.start(tmp_path / "out", "d").finish(check=True)
    assert seaweed.steps("d") == list(range(1, 301))
    assert "resuming at step 300" in seaweed.start(tmp_path / "new", "d").finish(check=True).output
