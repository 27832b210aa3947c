"""Right, or refused: generated jobs, with a stop in the middle, against a plain loop in one process.

`make differential` runs many more of them.
"""

import os

import pytest
import torch

from tests.harness import reports, same_weights, train, weights
from tests.trainer.differential import cases

TOLERANCE = {torch.float64: 1e-6, torch.float32: 2e-4, torch.bfloat16: 0.1}


@pytest.mark.parametrize("seed", range(int(os.environ.get("DIFFERENTIAL_CASES", 12))))
def test_a_generated_job_gives_plain_pytorchs_result_or_is_refused(tmp_path, seed):
    print(case := cases.Case(seed))

    def run(out, steps, leg):
        ranks, parallel = case.legs[leg]
        words = [f"{cases.__name__}:job", "--job.seed", seed, "--steps", steps, "--parallel", parallel]
        words += ["--fsdp.shard_over", case.shard_over] if parallel == "fsdp" else []
        result = train(*words, "--out", tmp_path / out, "--device", "cpu", ranks=ranks, check=False)
        assert "Traceback" not in result.output, result.output
        return result

    for leg, steps in enumerate([case.stop, cases.STEPS]):
        result = run("parts", steps, leg)
        if name := case.refusal(case.legs[leg][1]):
            assert result.code == 1 and name in result.output.partition("error:")[2], result.output
            return
        assert result.code == 0 or "no gradient has been finite since step 1," in result.output, result.output

    (state, loss), tolerance = cases.plain_loop(case), TOLERANCE[case.dtype]
    torch.testing.assert_close(weights(tmp_path / "parts"), dict(state), rtol=0, atol=tolerance)
    assert reports(tmp_path / "parts")[-1]["valid/loss"] == pytest.approx(loss, rel=5 * tolerance)
    if case.legs[0] == case.legs[1] and "cosine" not in case.traits:  # whose horizon would differ
        run("whole", cases.STEPS, 0)
        assert same_weights(tmp_path / "whole", tmp_path / "parts")
