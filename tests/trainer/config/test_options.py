import re
from pathlib import Path

import pytest
import torch

from loader_workers.command_line.job_function import JobFunction
from loader_workers.command_line.user_options import UserOptions
from tests.harness import ROOT
from trainer import Job, StokerError
from trainer.config.resolve import configure, options_from_python
from trainer.options import RunOptions, flat
from trainer.ranks.device import choose
from trainer.ranks.rendezvous import RankInfo


def job(
    rate: float = 0.1,
    label: str = "x",
    data: Path | None = None,
    more: list[Path] | None = None,
    kind: str = "",
):
    extras = {
        "optimizer": {"optimizer": lambda model: None},
        "scheduler": {"scheduler": lambda optimizer: None},
        "lockstep": {"lockstep": True},
        "lanes": {"lanes": True, "step": print},
    }
    defaults = {"steps": 400, "batch.tokens": 64, "optim.schedule": "cosine", "optim.floor": 0.1}
    return Job(model=list, train=list, loss=print, defaults=defaults, **extras.get(kind, {}))


def resolve(*words, saved=None, ranks=2):
    given = UserOptions([str(word) for word in words])
    return configure(given, JobFunction(f"{__name__}:job"), saved or {}, ranks).state_dict()


def from_file(tmp_path, content, *words):
    (tmp_path / "my réglages.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return resolve("--config", tmp_path / "my réglages.yaml", *words)


def test_flags_beat_the_environment_which_beats_the_file_which_beats_the_job(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_OPTIM__WARMUP", "2")
    monkeypatch.setenv("STOKER_SEED", "2")
    values = from_file(tmp_path, "steps: 1\nseed: 1\noptim:\n  warmup: 1\n", "--seed=3")
    assert [values[key] for key in ("batch.tokens", "steps", "optim.warmup", "seed")] == [64, 1, 2, 3]


def test_either_limit_or_batch_measure_replaces_the_jobs(tmp_path):
    values = resolve("--epochs", 2, "--batch.size", 3)
    assert [values[key] for key in ("steps", "epochs", "batch.size", "batch.tokens")] == [None, 2, 3, None]
    assert from_file(tmp_path, "batch.size: 3", "--batch.tokens", 9)["batch.size"] is None


def test_numbers_are_read_as_people_write_them(tmp_path):
    text = "steps: 10_000\njob:\n  rate: 1e-3\noptim:\n  lr: 3E-4\n  betas: [0.9, 9.5e-1]\n"
    text += "valid:\n  every: 1_000\n"
    flags = ["--steps", "10_000", "--job.rate", "1e-3", "--optim.lr=3E-4", "--optim.betas", "[0.9, 9.5e-1]"]
    for values in from_file(tmp_path, text), resolve(*flags, "--valid.every", "1_000"):
        keys = "steps", "job.rate", "optim.lr", "optim.betas", "valid.every"
        assert [values[key] for key in keys] == [10_000, 0.001, 0.0003, [0.9, 0.95], 1000]


def test_a_colon_does_not_make_a_number_of_base_60():
    assert resolve("--skip_steps", "5:8", "--job.label", "1:30")["skip_steps"] == "5:8"
    for key in "--steps", "--valid.every", "--job.rate":
        with pytest.raises(StokerError, match=f"{key} cannot be '1:30'"):
            resolve(key, "1:30")


def test_a_leading_zero_does_not_make_a_number_octal(tmp_path):
    assert from_file(tmp_path, "seed: 010")["seed"] == resolve("--seed", "010")["seed"] == 10


@pytest.mark.parametrize("text", ["no", "007", "1e3", "null", "a: b", "[x]", "#1", ""])
def test_text_stays_text(tmp_path, text):
    assert resolve(f"--job.label={text}")["job.label"] == text
    quoted = text if text.isalnum() else f"'{text}'"
    assert from_file(tmp_path, f"job:\n  label: {quoted}")["job.label"] == text


@pytest.mark.parametrize(
    "content", [b"\xef\xbb\xbfsteps: 7\r\n\r\njob:\r\n", b"---\n# note\nsteps: 7", b"steps: '7'\n"]
)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, content):
    assert from_file(tmp_path, content) == resolve("--steps", 7)


def test_paths_may_hold_spaces_accents_and_a_tilde(monkeypatch):
    monkeypatch.setenv("HOME", "/home/é")
    values = resolve("--job.data", "~/my data: #1", "--job.more", "~/a, b", "--keys", "~/2024")
    assert values["job.data"] == "/home/é/my data: #1"
    assert (values["job.more"], values["keys"]) == (["/home/é/a, b"], "/home/é/2024")
    assert resolve("--job.data", "2024", "--job.more", "[1, b]")["job.more"] == ["1", "b"]


BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{name}: &{name} [{', '.join(['*' + before] * 9)}]\n"
    for before, name in zip("abcdefghi", "bcdefghij", strict=True)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("optim:\n  lrr: 1", r"réglages.yaml: unknown key optim.lrr; did you mean optim.lr\?"),
        ("steps: 1\nseed: [1", "réglages.yaml, line 2"),
        ("steps: 1\n\tseed: 1", "réglages.yaml, line 2"),
        ("steps: 1\nseed: 2\nsteps: 3", "réglages.yaml, line 3: steps is given twice"),
        (b"steps: 1\n# caf\xe9\n", "réglages.yaml, line 2: not UTF-8"),
        ("optim.lr: 1\noptim:\n  lr: 2", "optim.lr is given twice"),
        ("- steps", "must hold lines of `option: value`"),
        ("a: " + "[" * 5000, "nested too deep"),
        ("a: &a [*a]", "réglages.yaml"),
        (BOMB, "too many for a config"),
        ("#" * 2_000_000, "too large for a config"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, message):
    with pytest.raises(StokerError, match=message):
        from_file(tmp_path, content)


EMPTY = "out mirror resume init keys config metrics.host valid.every job.data job.more"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--batch.sise 3", r"unknown option --batch.sise; did you mean --batch.size\?"),
        ("--job.rat 3", r"did you mean --job.rate\?"),
        ("--steps many", "--steps cannot be 'many'"),
        ("--steps", "--steps needs a value"),
        ("--out", "--out needs a value"),
        ("--parallel zero", "--parallel cannot be 'zero'.*fsdp"),
        ("--queue.size 0", "--queue.size must be from 1 to 1024"),
        ("--optim.lr nan", "--optim.lr"),
        ("--valid.every often", "--valid.every cannot be 'often'"),
        ("--batch.per_step 2,9:4,3:1", "--batch.per_step cannot be"),
        ("--batch.per_step 0", "--batch.per_step cannot be"),
        ("--batch.size 2 --batch.tokens 9", "not both"),
        ("--job.kind optimizer --optim.lr 0.001", "--optim.lr would have no effect"),
        ("--job.kind scheduler --optim.warmup 5", "--optim.warmup would have no effect"),
        ("--optim.decay 0.5", "the cosine schedule does not use it"),
        ("--valid.patience 3", "need a job that validates"),
        ("--job.kind lockstep --batch.per_step 3", "a multiple of its 2 ranks"),
        ("--job.kind lockstep --parallel exact", "does not support a lockstep job"),
        ("--job.kind lanes --epochs 1", "counts in steps"),
        ("--mirror false", "--mirror cannot be 'false'; it takes a URL or a path"),
        ("--mirror 0", "--mirror cannot be '0'"),
        ("--out None", "--out cannot be 'None'.*./None"),
        ("--resume true", "--resume cannot be 'true'"),
        ("--report.wandb false", "--report.wandb cannot be 'false'; it takes a project's name"),
        ("--report.wandb True", "--report.wandb cannot be 'True'"),
        ("--mirror s3:/bucket/x", "--mirror has 's3:/' with one slash"),
        ("--mirror /home/me/gs:/bucket/x", "--mirror has 'gs:/' with one slash"),
        ("--init s3:/bucket/x", "--init has 's3:/' with one slash"),
        ("--mirror s3//bucket/x", "neither a plain path nor a URL"),
        ("--mirror remote:bucket", "neither a plain path nor a URL"),
        ("--mirror 's3://bucket'", "neither a plain path nor a URL"),
        ("--mirror ${BUCKET}/a", "neither a plain path nor a URL"),
        *((f"--{key}=", f"--{key} is empty") for key in EMPTY.split()),
        ("--job.more [a-{0..3}.txt]", "--job.more is not a list.*put quotes around"),
        ("--config a.yaml --config b.yaml", "--config is given twice"),
        ("--config nowhere.yaml", "nowhere.yaml: No such file"),
    ],
)
def test_a_bad_option_is_named(words, message):
    with pytest.raises(StokerError, match=message):
        resolve(*words.split())


@pytest.mark.parametrize("key", ["skip_steps", "profile", "batch.per_step", "time_limit"])
def test_a_space_does_not_join_two_numbers(key):
    with pytest.raises(StokerError, match=f"--{key} cannot be '12 13"):
        resolve(f"--{key}", "12 13m" if key == "time_limit" else "12 13")


@pytest.mark.parametrize(
    "options", [{"mirror": Path("s3://bucket/x")}, {"mirror": False}, {"report.wandb": False}, {"out": ""}]
)
def test_python_values_that_were_not_meant_are_refused_too(options):
    with pytest.raises(StokerError, match=f"--{next(iter(options))} "):
        configure(options_from_python(options), JobFunction(f"{__name__}:job"), {}, 1)


@pytest.mark.parametrize("mirror", ["./false", "backup", "/mnt/run-10:30", "./remote:bucket", "s3://b/a:/c"])
def test_an_odd_name_is_obeyed_once_it_is_plainly_meant(mirror):
    assert resolve("--mirror", mirror)["mirror"] == mirror


def test_a_tilde_alone_in_a_file_is_null_and_not_the_home_folder(tmp_path):
    values = from_file(tmp_path, "mirror: ~\njob:\n  data: ~\n  label: '~'")
    assert [values[key] for key in ("mirror", "job.data", "job.label")] == [None, None, "~"]


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("STOKER_OPTIM_LR", "STOKER_OPTIM__LR"),
        ("STOKER_MIROR", "STOKER_MIRROR"),
        ("STOKER_JOB_RATE", "STOKER_JOB__RATE"),
        ("STOKER_METRICS_PORT", "STOKER_METRICS__PORT"),
    ],
)
def test_a_mistyped_variable_is_refused(monkeypatch, name, meant):
    monkeypatch.setenv(name, "1")
    with pytest.raises(StokerError, match=f"{name} names no option.*did you mean {meant}"):
        resolve()


def test_the_variables_of_launch_files_loader_hosts_and_kubernetes_are_no_mistakes(monkeypatch):
    plain = resolve()
    files = [*ROOT.glob("docker/compose*.yaml"), ROOT / "launch/slurm.sbatch"]
    names = set(re.findall(r"STOKER_\w+", "".join(map(Path.read_text, files)))) - {"STOKER_KEYS"}
    links = "SERVICE_HOST SERVICE_PORT SERVICE_PORT_PERMITS PORT PORT_7700_TCP PORT_7700_TCP_ADDR"
    names |= {f"{service}_{link}" for service in ("STOKER", "STOKER_LOADER") for link in links.split()}
    for name in *names, "STOKER_BIND", "STOKER_DATA_PORT", "STOKER_JOB__HF_TOKEN":
        monkeypatch.setenv(name, "1")
    assert resolve() == plain


def test_a_jobs_default_for_another_schedule_is_dropped_not_refused():
    assert resolve("--optim.schedule", "constant")["optim.floor"] is None


def test_a_switch_does_not_swallow_the_job():
    given = UserOptions(["--insecure", "mine:job", "--compile", "false"])
    assert (given.job_name(None), given.values(["insecure", "compile"])) == (
        "mine:job",
        {"insecure": "true", "compile": "false"},
    )


@pytest.mark.parametrize("key", [key for key, value in flat(RunOptions()).items() if isinstance(value, bool)])
def test_the_job_may_follow_any_boolean_option(key):
    assert UserOptions([f"--{key}", "mine:job"]).job_name(None) == "mine:job"


def test_each_rank_gets_a_gpu_of_its_own_unless_gloo_is_chosen():
    info = RankInfo(rank=7, size=8, local_rank=3, local_size=4)
    assert choose(RunOptions(), info, gpus=4) == (torch.device("cuda", 3), "nccl")
    assert choose(RunOptions(), info, gpus=0) == (torch.device("cpu"), "gloo")
    assert choose(RunOptions(backend="gloo"), info, gpus=2) == (torch.device("cuda", 1), "gloo")
    with pytest.raises(StokerError, match=r"4 ranks but 2 GPUs.*--backend gloo"):
        choose(RunOptions(), info, gpus=2)
    with pytest.raises(StokerError, match="--device cuda needs a GPU"):
        choose(RunOptions(device="cuda"), info, gpus=0)
