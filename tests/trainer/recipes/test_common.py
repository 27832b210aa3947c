import math

import pytest

from trainer import StokerError
from trainer.recipes.common import check_at_least, check_fractions


def test_an_option_that_is_left_out_passes_and_nan_does_not():
    check_at_least(1, rank=None, width=1)
    with pytest.raises(StokerError, match=r"--job\.lr must be at least 0, not nan"):
        check_at_least(0, lr=math.nan)
    with pytest.raises(StokerError, match=r"--job\.dropout must be at least 0 and under 1, not nan"):
        check_fractions(dropout=math.nan)
