import json

import pytest

from tests.faults.injector import FaultInjector


class AmendedRun(FaultInjector):
    job = "tests.jobs.amended:shards"

    def write(self, spec, name="spec.json"):
        (self.folder / name).write_text(json.dumps(spec))

    def start(self, *words, **how):
        return super().start(*words, job=self.job, **how)

    def refusal(self, *words, **how):
        result = self.train(*words, check=False, **how)
        assert result.code == 1, result.output
        return result.output

    def batches(self):
        """Each micro-batch's step, epoch and values, once even if its step was taken again."""
        lines = dict.fromkeys((self.folder / "taken").read_text().splitlines())
        return sorted(map(json.loads, lines), key=lambda batch: batch[0])

    def taken(self, steps=range(1 << 30), epoch=None):
        chosen = (batch for batch in self.batches() if batch[0] in steps and epoch in (None, batch[1]))
        return [value for _, _, values in chosen for value in values]


@pytest.fixture
def runs(tmp_path):
    """Makes a run in a folder of its own, given a name and a job of `tests.jobs.amended`."""
    made = []

    def make(name="one", job="shards"):
        made.append(AmendedRun(tmp_path / name))
        made[-1].job = f"tests.jobs.amended:{job}"
        return made[-1]

    yield make
    for run in made:
        run.close()
