"""One of torchft's replica groups, of one process. It runs in torchft's environment until it is killed.

As torchft advises, the replica saves its place in the data after every step, and gets the model and the
optimizer from a live peer. As in torchft's example, the sampler moves on whether or not a step was committed.
"""

import itertools
import os
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torchft
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchft.checkpointing.pg_transport import PGTransport

from benchmarks.faults.recovery import trace, workload

# A survivor that gloo does not tell of the death waits this long. torchft's example has 5 seconds.
_COLLECTIVE_TIMEOUT = timedelta(seconds=0.5)


def batches(replica: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """This replica's batches from its saved place on. Each epoch's examples get ids of their own."""
    rows, place = workload.Rows(), Path(f"place-{replica}")
    sampler = torchft.DistributedSampler(rows, replica, trace.RANKS, group_rank=0, num_replicas=1)
    with place.open("ab", buffering=0) as file:  # one byte for each batch, which a kill cannot tear
        first_epoch, done = divmod(place.stat().st_size, workload.STEPS_PER_EPOCH)
        for epoch in itertools.count(first_epoch):
            sampler.set_epoch(epoch)
            rest = list(sampler)[done * workload.BATCH_SIZE :]
            for x, y, ids in DataLoader(rows, workload.BATCH_SIZE, sampler=rest):
                yield x, y, ids + epoch * workload.EXAMPLES
                file.write(b".")
            done = 0


def join(replica: int, store_port: int, model: nn.Module, adamw: torch.optim.AdamW) -> torchft.Manager:
    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        adamw.load_state_dict(state["adamw"])

    group = torchft.ProcessGroupGloo(_COLLECTIVE_TIMEOUT)
    return torchft.Manager(
        pg=group,
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "adamw": adamw.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store_port,
        hostname="127.0.0.1",
        replica_id=f"replica_{replica}",
        checkpoint_transport=PGTransport(group, _COLLECTIVE_TIMEOUT, torch.device("cpu")),
        init_sync=False,  # every replica builds the model from one seed
    )


def average_gradients(manager: torchft.Manager, model: nn.Module) -> None:
    """One all-reduce, as DDP would make for a model of this size.

    `torchft.DistributedDataParallel` would end the survivors: in 0.2.0 it fails an assertion when a gloo
    all-reduce fails.
    """
    gradients = [parameter.grad for parameter in model.parameters()]
    flat = nn.utils.parameters_to_vector(gradients)
    manager.allreduce(flat).wait()
    nn.utils.vector_to_parameters(flat, gradients)


def main() -> None:
    replica = int(os.environ["RANK"])
    torch.manual_seed(0)
    model = workload.Model()
    torch.manual_seed(1 + replica)  # for dropout
    adamw = torch.optim.AdamW(model.parameters(), workload.LEARNING_RATE, weight_decay=0)
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = join(replica, store.port, model, adamw)
    for batch in batches(replica):
        manager.start_quorum()
        adamw.zero_grad()
        (workload.summed_loss(model, batch) / workload.BATCH_SIZE).backward()
        average_gradients(manager, model)
        if manager.should_commit():
            trace.append("commits", [manager.current_step() - 1, manager.num_participants()])
            adamw.step()


if __name__ == "__main__":
    main()
