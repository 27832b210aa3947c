"""The options in a checkpoint can be read back."""

import json
from collections.abc import Callable
from pathlib import Path

import pytest
from torch import nn

from loader_workers.config.job_function import JobFunction
from loader_workers.config.user_options import UserOptions
from trainer import Job
from trainer.startup.configure import configure
from trainer.stateful import Mismatch


def with_containers(paths: list[Path], named: dict[str, list[Path]], pair: tuple[list[float], Path]):
    paths.reverse()


def test_parsing_leaves_a_checkpoints_options_as_they_were():
    """A manifest that differs from its file has another checksum, and passes for a replaced checkpoint."""
    text = '{"job.paths": ["a", "b"], "job.named": {"x": ["c"]}, "job.pair": [[1], "d"]}'
    saved = json.loads(text)
    JobFunction(f"{__name__}:with_containers").call(saved)
    assert json.dumps(saved) == text


def with_objects(
    tags: set[str] | None = None,
    layers: frozenset[int] = frozenset(),
    norm: type[nn.Module] = nn.LayerNorm,
    activation: Callable = nn.functional.gelu,
    text: str = "{1, 2}",
):
    return Job(model=lambda: (tags, layers, norm, activation, text), train=list, loss=print)


def resumed(saved, *words):
    config = configure(UserOptions(words), JobFunction(f"{__name__}:with_objects"), saved, 1, [])
    config.check(saved or config.state_dict())
    return config


def test_sets_classes_and_functions_come_back_from_a_checkpoint():
    first = resumed({}, "--job.tags", "[c,a,b]", "--job.activation", "torch.nn.functional.silu")
    saved = json.loads(json.dumps(first.state_dict()))
    assert saved["job.tags"] == ["a", "b", "c"]
    assert resumed(saved).job.model() == ({*"abc"}, set(), nn.LayerNorm, nn.functional.silu, "{1, 2}")
    assert resumed(resumed({}).state_dict()).job.model()[3] is nn.functional.gelu


@pytest.mark.parametrize("layers", [frozenset(), frozenset({10, 2})])
def test_sets_and_classes_that_a_release_stored_as_text_come_back(layers):
    saved = {"job.tags": "{'c', 'a'}", "job.layers": str(layers), "job.norm": str(nn.RMSNorm)}
    saved["name"] = f"{__name__}:with_objects"
    assert resumed(saved).job.model()[:3] == ({"a", "c"}, layers, nn.RMSNorm)
    resumed(saved, "--job.tags", "[a,c]", "--job.norm", "torch.nn.RMSNorm")
    with pytest.raises(Mismatch, match=r"--job\.tags is"):
        resumed(saved, "--job.tags", "[a]")
