"""The workload as Stoker's jobs, one for each form of data."""

from dataclasses import replace

from benchmarks.faults.recovery import workload
from trainer import Job, Loss


def indexed() -> Job:
    return Job(
        model=workload.Model,
        train=workload.Rows,
        loss=lambda model, batch: Loss(workload.summed_loss(model, batch), len(batch[0])),
        defaults={
            "batch.size": workload.BATCH_SIZE,
            "optim.lr": workload.LEARNING_RATE,
            "optim.weight_decay": 0.0,
        },
    )


def stream() -> Job:
    return replace(indexed(), train=workload.StreamedRows)
