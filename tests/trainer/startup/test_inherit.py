"""Forgetting an option when a run resumes changes nothing."""

import yaml

from tests.jobs.editable import pairs, saved_steps, train
from trainer import Hook
from trainer.config.inherit import inherited
from trainer.options import RunOptions, flat


def config(out):
    return yaml.safe_load((out / "config.yaml").read_text())


def test_only_the_options_that_say_where_a_start_runs_are_forgotten():
    """A new option must be put on one side or the other."""
    options = flat(RunOptions())
    assert " ".join(key for key in options if key not in inherited(options, [], {}, amends=False)) == (
        "out resume branch amend new_epoch init mirror mirror_wait_seconds time_limit profile device backend "
        "keys insecure queue.size loaders.local loaders.connect loaders.check_batches report.tensorboard "
        "report.wandb metrics.port metrics.host"
    )


def with_defaults(lr):
    defaults = {"steps": 2, "checkpoint.keep": 1, "optim.clip": 1.0, "valid.every": 4}
    return {"valid": pairs, "hooks": {"probe": Hook(lambda run: None, every=5)}, "defaults": defaults}


def test_given_options_outlast_the_command_line(tmp_path):
    options = ["--checkpoint.every", 1, "--checkpoint.keep", 20, "--parallel", "exact", "--deterministic"]
    options += ["--valid.every", 3, "--hooks.probe", 2, "--optim.clip", "null", "--loaders.skip_examples", 1]
    train(with_defaults, tmp_path, *options, "--epochs", 1)
    before = config(tmp_path)
    assert "changed" not in train(with_defaults, tmp_path).output
    assert config(tmp_path) == before
    assert "--steps is 14 and was unset" in train(with_defaults, tmp_path, "--steps", 14).output
    assert saved_steps(tmp_path) == list(range(1, 15))


def new_defaults(lr):
    defaults = {"epochs": 1, "checkpoint.keep": 2, "optim.clip": 0.5, "valid.every": 6, "batch.size": 4}
    return with_defaults(lr) | {"defaults": defaults}


def test_a_jobs_new_default_holds_unless_the_user_chose_otherwise(tmp_path):
    train(with_defaults, tmp_path, "--valid.every", 3)
    output, now = train(new_defaults, tmp_path).output, config(tmp_path)
    assert (now["optim"]["clip"], now["valid"]["every"]) == (0.5, 3) and "finished at step 12" in output
    assert "--optim.clip is 0.5 and was 1.0" in output and "--batch.size stays 8" in output
