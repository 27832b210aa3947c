"""Skips a job's own step. The step has to run, since only it knows its batches, and is then undone."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from loader_workers.protocol import nest
from trainer.compat.pytree import tree_leaves, tree_map
from trainer.data.job_values import PublishedValues
from trainer.job import Run
from trainer.model.buffers import BufferSnapshot
from trainer.model.flags import ModelFlags
from trainer.ranks.device import Device
from trainer.ranks.shards import local
from trainer.step.update import Updaters


@contextmanager
def undone(run: Run, updaters: Updaters, published: PublishedValues, device: Device) -> Iterator[None]:
    """Meanwhile `run.update` changes nothing. The copies undo what the job changes by itself."""
    states = {one: _same_tensors(one.state) for one in run.optimizers.values()}
    leaves = [
        *run.model.parameters(),
        *tree_leaves(
            [[*one.state.values(), *(group.get("lr") for group in one.param_groups)] for one in states]
        ),
    ]
    copies = [(one, local(one).to("cpu", copy=True)) for one in leaves if isinstance(one, Tensor)]
    groups = {one: [(group, dict(group)) for group in one.param_groups] for one in states}
    flags = ModelFlags(run.model)
    buffers, pending = BufferSnapshot(run.model), dict(published.pending)
    holders: list[Any] = [run, *run.lanes]
    values = [nest.dumps(holder.state) for holder in holders]
    with ExitStack() as stack:
        for updater in updaters.values():
            stack.enter_context(updater.discarding())
        yield
    for tensor, copy in copies:
        local(tensor).copy_(copy)
    for optimizer, state in states.items():
        optimizer.state.clear()
        optimizer.state.update(state)
        optimizer.param_groups[:] = [group for group, _ in groups[optimizer]]
        for group, settings in groups[optimizer]:
            group.update(settings)
    flags.undo_changes()
    buffers.restore()
    published.pending = pending
    for holder, saved in zip(holders, values, strict=True):
        holder.state = device.copy(nest.loads(saved))


def _same_tensors(state: dict[Any, Any]) -> dict[Any, Any]:
    """A copy of the containers only."""
    return {parameter: tree_map(lambda leaf: leaf, entry) for parameter, entry in state.items()}
