"""A run that a release has stored, and what that release makes of it when it goes on by itself."""

import shutil
from functools import cached_property

from safetensors.torch import load

from tests.harness import reports
from tests.releases.trees import RELEASES, since
from trainer.storage.checkpoint import Checkpoint

STEPS = 10
COMMON = f"--steps {STEPS} --valid.every 2 --checkpoint.every 2 --report.every 1 --loaders.local 0".split()
"""Given at every start, since a run of release 080d4e2 does not keep them."""


def weights_of(checkpoint):
    raw, averaged = (checkpoint.stored_weights(averaged) for averaged in (False, True))
    return {
        (kind, name): one[name][...] for kind, one in (("raw", raw), ("averaged", averaged)) for name in one
    }


def outcome_of(run):
    """The last weights, the best checkpoint's step and weights, and the losses and scores by step."""
    last, best = (Checkpoint.open(run / "checkpoints" / which) for which in ("latest", "best"))
    assert last.step == STEPS
    scores = {
        (report["step"], key): value
        for report in reports(run)
        for key, value in report.items()
        if key in ("train/loss", "train/lr") or key.startswith(("valid/", "test/"))
    }
    return {"weights": weights_of(last), "best": weights_of(best), "best_step": best.step, "scores": scores}


class StoredRun:
    def __init__(self, trees, release, case, folder, data):
        self.trees, self.tree, self.today, self.case = trees, trees[release], trees["today"], case
        # Release 080d4e2 knows `--resume` by its absolute path, so every copy is used in the same place.
        self.folder, self._copy = folder / "work", folder / "stored"
        self.folder.mkdir()
        (self.folder / "data").symlink_to(data)
        self.words = [*COMMON, *case.command.split()]
        self.mirror = ["--mirror", "mirror"] if case.mirrored and release in since("0e2fe13") else []
        self.same_bits = not (case.clips and release == "080d4e2")
        self.origin = []
        """The `--resume` or `--init` of the run's latest command."""
        getattr(self, case.past)()
        self.step = Checkpoint.open(self.folder / "run/checkpoints/latest").step
        assert 0 < self.step < STEPS - 1
        shutil.copytree(self.folder, self._copy, symlinks=True)

    @property
    def command(self):
        return [*self.words, *self.origin, *self.mirror, "--out", "run"]

    def reset(self):
        """Put back what the release stored, and nothing else."""
        shutil.rmtree(self.folder)
        shutil.copytree(self._copy, self.folder, symlinks=True)

    def train(self, tree, *words, **how):
        return tree.train(*words, cwd=self.folder, ranks=self.case.ranks, **how)

    def stoker(self, tree, *words, **how):
        return tree.stoker(*words, cwd=self.folder, **how)

    @cached_property
    def expected(self):
        self.reset()
        assert f"resuming at step {self.step} " in self.train(self.tree, *self.command)
        return outcome_of(self.folder / "run")

    @cached_property
    def exported(self):
        self.reset()
        self.stoker(self.tree, "export", "run", "exported")
        return load((self.folder / "exported").read_bytes())

    # The pasts that a `Case` can name.

    def stopped(self):
        self.train(self.tree, *self.command, stop_after=5)

    def finished(self):
        self.train(self.tree, *self.command, "--steps", 5)

    def resumed(self):
        for _ in range(2):
            self.train(self.tree, *self.command, stop_after=2)

    def resumed_from_another(self):
        self.train(self.tree, *self.words, "--out", "first", stop_after=2)
        self.origin = ["--resume", "first"]
        self.train(self.tree, *self.command, stop_after=3)

    def gone_back(self):
        self.train(self.tree, *self.command, "--checkpoint.milestone", 2, stop_after=7)
        self.origin = ["--resume", "run/checkpoints/step-00000002", "--optim.lr", 0.005]
        self.train(self.tree, *self.command, stop_after=3)

    def initialized(self):
        self.train(self.tree, *self.words, "--out", "first", "--seed", 1, "--steps", 2)
        self.origin = ["--init", "first"]
        self.stopped()

    def upgraded(self):
        """The first release begins the run, and this one goes on with it."""
        self.train(self.trees[RELEASES[0]], *self.words, "--out", "run", stop_after=2)
        self.train(self.tree, *self.command, stop_after=3)
