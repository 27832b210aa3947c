"""The simulated cluster."""

import pytest

from benchmarks.fleet.simulation import Cluster, Scenario


def test_simulated_ranks_outlive_a_host_and_are_as_fast_as_their_loaders_allow():
    one_host_lost = Cluster(Scenario(ranks=16, hosts=8, workers=8, load=0.5, deaths=1)).run()
    assert one_host_lost["reissued"] > 0
    assert one_host_lost["busy"] == pytest.approx(100)
    overloaded = Cluster(Scenario(ranks=16, hosts=8, workers=8, load=2)).run()
    assert 40 < overloaded["busy"] < 52
