"""The options in a checkpoint can be read back."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

from loader_workers.command_line.job_function import JobFunction
from loader_workers.command_line.user_options import UserOptions
from trainer import Job, StokerError
from trainer.config.resolve import configure
from trainer.migrations import options_to_inherit
from trainer.stateful import Mismatch


def with_containers(paths: list[Path], named: dict[str, list[Path]], pair: tuple[list[float], Path]):
    paths.reverse()


def test_parsing_leaves_a_checkpoints_options_as_they_were():
    """A manifest that differs from its file has another checksum, and passes for a replaced checkpoint."""
    text = '{"job.paths": ["a", "b"], "job.named": {"x": ["c"]}, "job.pair": [[1], "d"]}'
    saved = json.loads(text)
    JobFunction(f"{__name__}:with_containers").call(saved)
    assert json.dumps(saved) == text


@dataclass(frozen=True)
class Size:
    width: int = 1


def with_objects(
    tags: set[str] | None = None,
    layers: frozenset[int] = frozenset(),
    norm: type[nn.Module] = nn.LayerNorm,
    activation: Callable = nn.functional.gelu,
    text: str = "{1, 2}",
    dtype: torch.dtype = torch.float32,
    untyped=None,
    size: Size = Size(),
    other_size: Size | None = None,
):
    return Job(model=lambda: (tags, layers, norm, activation, text, dtype), train=list, loss=print)


def resumed(saved, *words):
    config = configure(UserOptions(words), JobFunction(f"{__name__}:with_objects"), saved, 1, [])
    config.check(saved or config.state_dict())
    return config


def test_sets_and_the_jobs_own_classes_and_functions_come_back_from_a_checkpoint():
    silu = "--job.activation", "torch.nn.functional.silu"
    data = "--job.tags", "[c,a,b]", "--job.dtype", "torch.bfloat16", "--job.other_size", "{width: 2}"
    first = resumed({}, *data, *silu)
    saved = json.loads(json.dumps(first.state_dict()))
    assert saved["job.tags"] == ["a", "b", "c"]
    expected = {*"abc"}, set(), nn.LayerNorm, nn.functional.silu, "{1, 2}", torch.bfloat16
    assert resumed(saved, *silu).job.model() == expected
    assert resumed(resumed({}).state_dict()).job.model()[3] is nn.functional.gelu


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("job.activation", "os.getcwd"),
        ("job.activation", "colorsys.rgb_to_hsv"),
        ("job.norm", "<class 'colorsys.Norm'>"),
        ("job.size", {"class_path": "colorsys.Thing"}),
        ("job.dtype", "colorsys.ONE_THIRD"),
        ("job.untyped", [{"class_path": "colorsys.Thing"}]),
        ("job.untyped", "{class_path: colorsys.Thing}"),
    ],
)
def test_a_checkpoint_cannot_have_code_imported_or_called(key, value, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    saved = resumed({}).state_dict() | {key: value}
    with pytest.raises(StokerError, match=f"--{key} names code.* give that option again"):
        resumed(saved)
    with pytest.raises(StokerError, match="names code"):
        options_to_inherit(saved, JobFunction(f"{__name__}:with_objects"), {})
    assert "colorsys" not in sys.modules


@pytest.mark.parametrize("layers", [frozenset(), frozenset({10, 2})])
def test_sets_and_classes_that_a_release_stored_as_text_come_back(layers):
    saved = {"job.tags": "{'c', 'a'}", "job.layers": str(layers), "job.norm": str(nn.RMSNorm)}
    saved["name"] = f"{__name__}:with_objects"
    norm = "--job.norm", "torch.nn.RMSNorm"
    assert resumed(saved, *norm).job.model()[:3] == ({"a", "c"}, layers, nn.RMSNorm)
    resumed(saved, "--job.tags", "[a,c]", *norm)
    assert resumed(saved | {"job.norm": str(nn.LayerNorm)}).job.model()[2] is nn.LayerNorm
    with pytest.raises(Mismatch, match=r"--job\.tags is"):
        resumed(saved, "--job.tags", "[a]", *norm)
