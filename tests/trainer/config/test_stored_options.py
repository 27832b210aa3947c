"""The options in a checkpoint can be read back."""

import json
from pathlib import Path

from loader_workers.config.job_function import JobFunction


def with_containers(paths: list[Path], named: dict[str, list[Path]], pair: tuple[list[float], Path]):
    paths.reverse()


def test_parsing_leaves_a_checkpoints_options_as_they_were():
    """A manifest that differs from its file has another checksum, and passes for a replaced checkpoint."""
    text = '{"job.paths": ["a", "b"], "job.named": {"x": ["c"]}, "job.pair": [[1], "d"]}'
    saved = json.loads(text)
    JobFunction(f"{__name__}:with_containers").call(saved)
    assert json.dumps(saved) == text
