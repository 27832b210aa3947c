"""The GPU's phase timer, on a simulated stream and clock."""

from types import SimpleNamespace

import pytest
import torch

from trainer.ranks.cuda_timer import SAMPLE_EVERY, CudaPhaseTimer


class Gpu:
    """One stream. Kernels run in order, each once it has been launched."""

    def __init__(self, monkeypatch):
        self.now = self.free_at = 0.0
        self.events = 0
        monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: Event())
        monkeypatch.setattr(CudaPhaseTimer, "_clock", lambda _: self.now)
        self.timer = CudaPhaseTimer(SimpleNamespace(heartbeat=lambda activity: None), self)

    def query(self):
        return self.free_at <= self.now

    def run(self, steps, **phases):
        """Each phase takes some milliseconds of the host's, and some of the GPU's."""
        for _ in range(steps):
            last_step_done = self.free_at
            for phase, (host, device) in phases.items():
                self.timer.enter(phase)
                if phase == "data":
                    self.timer.start_step()
                self.free_at = max(self.free_at, self.now) + device / 1000
                self.now += host / 1000
            self.now = max(self.now, last_step_done)  # an update reads the outcome of the one before

    def seconds(self):
        self.now = max(self.now, self.free_at)
        self.timer.update_totals()
        return self.timer.seconds()


class Event:
    def record(self, gpu):
        self.gpu, self.at = gpu, max(gpu.now, gpu.free_at)
        gpu.events += 1

    def query(self):
        return self.at <= self.gpu.now

    def elapsed_time(self, later):
        assert later.query(), "CUDA refuses to read an event that is not done"
        return 1000 * (later.at - self.at)


@pytest.fixture
def gpu(monkeypatch):
    return Gpu(monkeypatch)


BUSY = {"data": (0.1, 0), "forward": (1, 6), "backward": (1, 12), "update": (0.5, 2)}
IDLE = {"data": (0.5, 0), "forward": (1, 0.1), "backward": (2, 0.2), "update": (1.5, 0.1)}


@pytest.mark.parametrize(
    ("phases", "shares", "host_bound"), [(BUSY, [0, 0.3, 0.6, 0.1], 0), (IDLE, [0.1, 0.2, 0.4, 0.3], 1)]
)
def test_a_few_events_split_short_steps_as_the_gpu_sees_them(gpu, phases, shares, host_bound):
    gpu.run(100 * SAMPLE_EVERY, **phases)
    seconds = gpu.seconds()
    assert [seconds[phase] / gpu.now for phase in phases] == pytest.approx(shares, abs=0.005)
    assert gpu.timer.host_bound == host_bound
    assert gpu.events < 100 * 7


def test_every_long_step_is_timed(gpu):
    gpu.run(20, data=(1, 0), forward=(5, 100), backward=(5, 200), update=(1, 10))
    gpu.run(20, data=(1, 0), forward=(5, 200), backward=(5, 100), update=(1, 10))
    seconds = gpu.seconds()
    assert (seconds["forward"], seconds["backward"]) == pytest.approx((6, 6), rel=0.02)


@pytest.mark.parametrize("wait", [20, 60, 500])
@pytest.mark.parametrize("loaders", [2, 4, 16])
def test_waits_for_loaders_that_take_turns_are_counted_fairly(gpu, loaders, wait):
    for _ in range(40 * SAMPLE_EVERY):
        gpu.run(loaders - 1, **IDLE | {"data": (0, 0)})
        gpu.run(1, **IDLE | {"data": (wait, 0)})
    assert gpu.seconds()["data"] == pytest.approx(40 * SAMPLE_EVERY * wait / 1000, rel=0.25)


@pytest.mark.parametrize("before", range(SAMPLE_EVERY - 1, SAMPLE_EVERY + 3))
@pytest.mark.parametrize("phase", ["data", "save"])
def test_one_stall_counts_whether_or_not_its_step_is_timed(gpu, before, phase):
    gpu.run(before, **BUSY)
    gpu.run(1, **BUSY | {phase: (10_000, 0)})
    gpu.run(200, **BUSY)
    seconds = gpu.seconds()
    assert seconds[phase] == pytest.approx(10, rel=0.1)
    assert sum(seconds.values()) == pytest.approx(gpu.now, rel=0.01)
