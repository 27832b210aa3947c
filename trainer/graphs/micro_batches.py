"""Runs a micro-batch's forward and backward passes as a graph, once batches of its shapes repeat."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch

from loader_workers import StokerError
from loader_workers.protocol import nest
from loader_workers.randomness.global_rng import save_states
from trainer.graphs.graph import MAX_GRAPHS, Graph, GraphCache
from trainer.graphs.python_state import PythonState
from trainer.graphs.result import Result, disagreement
from trainer.graphs.signature import Signature, describe_difference, take_apart
from trainer.progress import RunProgress
from trainer.ranks.device import Device

log = logging.getLogger("stoker")

CHECK_EVERY = 500
"""Steps between comparisons of a graph with an eager run. Its first two steps are compared too."""
_JUDGED_AFTER = 200  # micro-batches
_GENERATORS = ("`random`", "`numpy.random`", "torch's CPU generator")


class _MicroBatchGraph(Graph[Result]):
    def __init__(self, function: Callable[[Any], Result], batch: Any, pool: Any) -> None:
        self.batch = fixed = nest.map_tensors(torch.clone, batch)
        self.inputs = take_apart(fixed)[1]
        self.checks = self.next_check = 0
        self.unchecked_from: int | None = None
        """The first step that has replayed this graph since its last check."""
        super().__init__(lambda: function(fixed), pool)

    def run(self, tensors: list[torch.Tensor]) -> Result:
        for fixed, tensor in zip(self.inputs, tensors, strict=True):
            fixed.copy_(tensor)
        return self.replay()


class MicroBatchGraphs:
    """A replay gives the bits of an eager run, so which batches have graphs changes no result."""

    def __init__(
        self,
        function: Callable[[Any], Result],
        roots: Callable[[], Mapping[str, Any]],
        tolerance: float,
        device: Device,
        progress: RunProgress,
    ) -> None:
        """`roots` gives, by name, the objects from which `function` can reach the job's Python state."""
        self._function, self._roots, self._tolerance = function, roots, tolerance
        self._device, self._progress = device, progress
        self._graphs = GraphCache[_MicroBatchGraph]()
        self._state = PythonState({})  # as it was when the graphs were captured
        self._announced = False
        self._runs = self._eager_runs = 0
        self._latest: list[Signature | None] = [(), ()]  # the last two signatures of eager runs that differ

    def run(self, batch: Any, seed: int) -> Result:
        """Use the result before the next call."""
        signature, tensors = take_apart(batch)
        graph = self._graphs.get(signature)
        if graph is None and signature is not None and self._graphs.is_warm(signature):
            graph = self._graphs[signature] = self._capture(batch)
        self._count(signature, eager=graph is None)
        if graph is None:
            return self._run_eagerly(batch, seed)
        if self._progress.step >= graph.next_check:
            return self._check(graph, batch, tensors, seed, self._progress.step + 1)
        graph.unchecked_from = graph.unchecked_from or self._progress.step + 1
        self._device.seed_gpu(seed)
        return graph.run(tensors)

    def check_all(self) -> None:
        """Between steps, check each graph that was replayed since its last check. The run is not changed."""
        for graph in [one for one in self._graphs.values() if one.unchecked_from]:
            batch = nest.map_tensors(torch.clone, graph.batch)
            with self._device.seeded(0), self._state.undone():
                self._check(graph, batch, take_apart(batch)[1], 0, self._progress.step)

    def clear(self) -> None:
        self._graphs.clear()
        self._state = PythonState({})

    def _run_eagerly(self, batch: Any, seed: int) -> Result:
        self._device.seed(seed)
        result = self._function(batch)
        if self._graphs and self._state.first_change(PythonState(self._roots())):
            self.clear()  # as when a longer batch has made a cache of positions grow
        return result

    def _capture(self, batch: Any) -> _MicroBatchGraph:
        self._state, generators = PythonState(self._roots()), save_states()
        graph = _MicroBatchGraph(self._function, batch, self._graphs.pool())
        if name := self._state.first_change(PythonState(self._roots())):
            raise StokerError(
                f"--cuda_graphs cannot capture a loss that changes {name}, since a replay runs no Python; "
                "keep it in a buffer, and change that in place, as with `copy_` or `add_`"
            )
        for name, before, after in zip(_GENERATORS, generators, save_states(), strict=True):
            if nest.dumps(before) != nest.dumps(after):
                raise StokerError(
                    f"--cuda_graphs cannot capture a loss that draws from {name}, since every replay would "
                    "get the same numbers; draw them on the GPU, or in the data set"
                )
        if not self._announced:
            self._announced = True
            log.info(f"replaying CUDA graphs from step {self._progress.step + 1}")
        return graph

    def _check(
        self, graph: _MicroBatchGraph, batch: Any, tensors: list[torch.Tensor], seed: int, step: int
    ) -> Result:
        """Compare two replays with an eager run. The replays are undone, so only the eager run counts."""
        replays = []
        for _ in range(2):
            with self._state.undone():
                self._device.seed_gpu(seed)
                replays.append(graph.run(tensors).copy())
        eager = self._run_eagerly(batch, seed)
        if problem := disagreement(eager, replays[0], replays[1], self._tolerance):
            doubt = f" Steps from {graph.unchecked_from} on may be wrong, so --resume from before them."
            raise StokerError(
                f"--cuda_graphs: at step {step} the loss does not do what its graph does: {problem}. "
                "It depends on something that changes in Python, which a replay cannot see."
                + (doubt if graph.unchecked_from else "")
            )
        graph.next_check = self._progress.step + (CHECK_EVERY if graph.checks else 1)
        graph.checks, graph.unchecked_from = graph.checks + 1, None
        return eager

    def _count(self, signature: Signature | None, eager: bool) -> None:
        self._runs += 1
        self._eager_runs += eager
        if eager and signature != self._latest[1]:
            self._latest = [self._latest[1], signature]
        if self._runs == _JUDGED_AFTER and 2 * self._eager_runs > self._runs:
            log.warning(
                f"warning: --cuda_graphs gains little, since {self._eager_runs} of the first {self._runs} "
                f"micro-batches ran eagerly: {describe_difference(*self._latest)}. Up to {MAX_GRAPHS} kinds "
                "of batch get graphs, so pad to a few shapes, and put whatever else varies in tensors"
            )
