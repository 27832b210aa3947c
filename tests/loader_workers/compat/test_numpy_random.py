import numpy as np
import pytest

from loader_workers.compat import numpy_random


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64, np.random.SFC64])
def test_a_snapshot_shows_every_draw_and_brings_it_back(kind):
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(kind(0))
    try:
        for _ in range(400):  # past the point where the Mersenne Twister renews its key
            before = numpy_random.snapshot()
            assert numpy_random.snapshot() == before
            drawn = np.random.rand()
            assert numpy_random.snapshot() != before
            numpy_random.restore(before)
            assert np.random.rand() == drawn
    finally:
        np.random.set_bit_generator(usual)
