"""A secret is never stored, logged, mirrored or compared."""

import itertools
import os
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import pytest
from torch.utils.data import default_collate

import trainer
from loader_workers import credentials
from loader_workers.command_line.job_function import JobFunction
from loader_workers.credentials import hide, names_secret, redact, without_hidden
from loader_workers.server.retries import Retries
from tests import harness
from tests.harness import loader_host, stoker, train
from tests.jobs import editable
from tests.trainer.mirror.runs import files_of
from trainer import Hook, Secret, StokerError

JOB = f"{__name__}:job"


def job(pin: Secret = "", api_token: str | None = None, url: str = "", eos_token: str = "</s>"):
    def loss(model, batch):
        if next(calls) and "FAIL" in os.environ:
            raise ConnectionError(f"{url} has refused {api_token!r}")
        return editable.squares(model, batch)

    def check(run):
        assert "|".join([pin, api_token, url]) == os.environ["EXPECTED"]

    calls, plain = itertools.count(), editable.job()
    return replace(
        plain,
        loss=loss,
        valid=editable.pairs,
        collate=lambda rows, key=api_token: default_collate(rows),
        hooks={"check": Hook(check)},
        free_options=(),
    )


def secrets(word):
    """Flags and variables that give each kind of secret, all of which begin with `hush`."""
    pin, token, url = f"hush-pin-{word}", f"hush-token-{word}", f"http://hush-url-{word}@127.0.0.1/a.jsonl"
    env = {"STOKER_JOB__API_TOKEN": token, "EXPECTED": f"{pin}|{token}|{url}", "WANDB_MODE": "offline"}
    return ["--job.pin", pin, "--job.url", url], env | {"WANDB_ERROR_REPORTING": "false"}


def leaks(folder, *outputs):
    places = files_of(folder) | dict(enumerate(map(str.encode, outputs)))
    return [name for name, content in places.items() if b"hush" in content]


def as_a_command(words):
    from trainer.main import main

    sys.argv[1:] = words
    status = main(words)
    sys.modules["wandb"].teardown()
    return status


def test_no_secret_reaches_the_folder_the_mirror_wandb_or_the_advice_and_each_may_change(tmp_path):
    (flags, env), words = secrets("old"), [JOB, "--out", tmp_path / "out", "--mirror", tmp_path / "mirror"]
    env |= {f"WANDB_{kind}_DIR": tmp_path / "wandb" for kind in ("CACHE", "CONFIG", "DATA")}
    first = harness.Started(
        f"{__name__}:as_a_command", [*words, *flags, "--steps", 2, "--report.wandb", "tests"], env=env
    ).finish(check=True)
    assert any(name.endswith(".wandb") for name in files_of(tmp_path))

    flags, env = secrets("new")
    failed = train(*words, *flags, "--steps", 6, env=env | {"FAIL": 1}, check=False)
    assert "http://<secret>@127.0.0.1/a.jsonl has refused '<secret>'" in failed.output
    assert "--job.pin '<secret>'" in failed.output and "--job.api_token" not in failed.output
    last = train(*words, *flags, "--steps", 6, env=env)
    assert "resuming at step 3" in last.output and "job." not in last.output.replace(JOB, "")
    assert not leaks(tmp_path, first.output, failed.output, last.output)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out, (flags, env) = tmp_path_factory.mktemp("secrets"), secrets("old")
    train(JOB, "--out", out, "--steps", 1, *flags, env=env)
    return out


def test_a_resume_that_leaves_a_secret_out_is_refused_by_name_and_so_is_its_config(run, tmp_path):
    flags, env = secrets("old")
    assert "--job.url had a secret" in train(JOB, "--out", run, *flags[:2], env=env, check=False).output
    refused = train("--config", run / "config.yaml", "--out", tmp_path, *flags, check=False)
    assert refused.code == 1 and "--job.api_token had a secret" in refused.output
    assert "STOKER_JOB__API_TOKEN" in refused.output


def test_the_rest_of_a_url_is_still_compared(run):
    flags, env = secrets("old")
    output = train(JOB, "--out", run, *flags, "--job.url", "http://hush@b/a", env=env, check=False).output
    assert "--job.url is 'http://127.0.0.1/a.jsonl' in the checkpoint but 'http://b/a' now" in output


def test_a_checkpoint_is_evaluated_without_its_secrets(run):
    assert '"valid/loss"' in stoker("evaluate", run, "--job", JOB).stdout


def fits(words):
    with pytest.raises(StokerError, match="has refused '<secret>'") as raised:
        trainer.fit(job, {"out": words[0], "steps": 2, "job.api_token": "hush-token"})
    assert "hush-token" not in "".join(traceback.format_exception(raised.value, limit=0))


def test_fit_raises_no_error_that_quotes_a_secret(tmp_path):
    harness.Started(f"{__name__}:fits", [tmp_path], env={"FAIL": 1}).finish(check=True)


def test_a_loader_host_may_have_secrets_of_its_own(tmp_path):
    (flags, env), (its_flags, its_env) = secrets("rank"), secrets("host")
    host = loader_host(JOB, *its_flags, env=its_env)
    result = train(JOB, "--out", tmp_path, "--steps", 2, *flags, "--loaders.connect", host.address, env=env)
    assert not leaks(tmp_path, result.output, host.output)


@pytest.fixture(autouse=True)
def _forget_secrets(monkeypatch):
    monkeypatch.setattr(credentials, "_remembered", set())


def test_a_loader_hides_its_own_secret_in_the_errors_that_it_has_retried():
    credentials.remember("hush-of-the-host", is_secret=True)
    retries = Retries(on_progress=lambda: None)
    assert retries.allow(OSError("refused hush-of-the-host"), "example 1")
    assert retries.lines == ["example 1: OSError: refused <secret>"]


def test_names_that_plainly_say_so():
    names = "api_key api_token hf_token password client_secret token OPENAI_API_KEY aws_secret_access_key"
    names += " hf_read_token github_pat Cookie api_tokens"
    assert all(map(names_secret, names.split()))
    assert not any(
        map(names_secret, ["eos_token", "max_tokens", "tokens", "sort_key", "password_file", "keys"])
    )


def other_kinds(
    later: "Secret | None" = None,
    password=None,
    use_auth_token: bool = False,
    token: int = 0,
    credentials: Path | None = None,
    storage_options: dict | None = None,
    api_key: str = "hush-default",
):
    return replace(editable.job(), free_options=())


def test_only_text_is_secret_by_its_name_and_a_dict_has_secrets_by_its_keys():
    given = {
        "later": "0123",
        "password": "1234",
        "use_auth_token": "true",
        "token": "7",
        "credentials": "a.json",
    }
    given["storage_options"] = "{key: hush, secret: hush, anon: false}"
    function = JobFunction("mine", other_kinds)
    assert function.call({f"job.{key}": value for key, value in given.items()}).options == {
        "job.later": "<secret>",
        "job.password": "<secret>",
        "job.use_auth_token": True,
        "job.token": 7,
        "job.credentials": "a.json",
        "job.storage_options": {"key": "<secret>", "secret": "<secret>", "anon": False},
    }
    function.call({"job.password": "hush/a+b="})
    assert hide("GET /?k=hush%2Fa%2Bb%3D") == "GET /?k=<secret>"
    with pytest.raises(StokerError, match="cannot be what was given"):
        function.call({"job.storage_options": "{secret: unknown"})
    assert hide("its default is hush-default") == "its default is <secret>"
    with pytest.raises(StokerError, match=r"--job\.api_key had a secret"):
        function.refuse_missing_secrets(function.call({"job.api_key": "hush-given"}).options)


@pytest.mark.parametrize(
    ("url", "bare"),
    [
        ("http://hush@host/a.jsonl", "http://host/a.jsonl"),
        ("git+https://hush:@host/a@v1", "git+https://host/a@v1"),
        ("postgres://me:hush@db:5432/a", "postgres://db:5432/a"),
        ("redis://:hu@sh@db", "redis://db"),
        ("sftp://me:hu/sh@host/a", "sftp://host/a"),
        ("https://b.example/a.tar?X-Amz-Date=1&X-Amz-Signature=hush", "https://b.example/a.tar"),
        ("az://c/a?sv=1&sig=hush&se=2", "az://c/a"),
        ("https://host/data?version=2&access_token=hush&key=hush", "https://host/data?version=2"),
        ("host=db password=hush port=1", "host=db password= port=1"),
        ("a.txt,https://hush@one/a https://me:hush@two/b", "a.txt,https://one/a https://two/b"),
    ],
)
def test_a_url_loses_its_secret_and_nothing_else(url, bare):
    assert "hu" not in hide(url) and without_hidden(redact(url)) == bare


@pytest.mark.parametrize(
    "url",
    [
        "abfs://container@account/a",
        "oci://bucket@space/a",
        "hf://datasets/me/a@main/b",
        "https://host:8080/a@b?version=2",
        "http://[::1]:80/a@b",
        "file:///a:b@c",
        "https://host/download?key=en.csv&eos_token=x",
        "tcp://a:1,tcp://b:2",
    ],
)
def test_a_url_with_no_secret_stays_whole(url):
    assert hide(url) == url
