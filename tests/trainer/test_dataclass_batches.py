"""Dataclasses and sparse tensors in a job's batches and in its state."""

import pytest

from tests.harness import loader_host, same_weights, stoker, train

JOB = "tests.jobs.graphs:job"


def run(out, steps, *words, **how):
    return train(JOB, "--out", out, "--steps", steps, "--optim.schedule", "constant", *words, **how)


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_trains_the_same_locally_and_resumed_through_a_loader_host(tmp_path, ranks):
    run(tmp_path / "whole", 6, ranks=ranks)
    remote = "--loaders.local", 0, "--loaders.connect", loader_host(JOB).address
    run(tmp_path / "parts", 3, *remote, ranks=ranks)
    assert not same_weights(tmp_path / "whole", tmp_path / "parts")
    assert "resum" in run(tmp_path / "parts", 6, *remote, ranks=ranks).output
    assert same_weights(tmp_path / "whole", tmp_path / "parts")


def test_resuming_refuses_another_class_other_fields_and_other_content(tmp_path):
    run(tmp_path, 2)
    for change, message in [
        ({"CLASS": "Other"}, "Visits is not defined in this process"),
        ({"FIELD": "total"}, "has the fields (total) in this process but (counts) in the data"),
        ({"SHIFT": 1}, "batch.y"),
    ]:
        result = run(tmp_path, 4, env=change, check=False)
        assert result.code and message in result.output and "Traceback" not in result.output


def test_what_does_not_read_the_state_does_not_need_its_class(tmp_path):
    run(out := tmp_path / "run", 2)
    stoker("export", out, tmp_path / "weights.safetensors")
    assert "finished" in stoker("status", out).stdout
    assert stoker("predict", out, "--job", JOB, stdin="line\n").stdout == "line\n"
    run(tmp_path / "next", 1, "--init", out, env={"CLASS": "Other"})
