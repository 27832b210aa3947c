"""The tensor operations that Stoker adds to a step. On a GPU, each costs the host a kernel launch."""

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

from tests.harness import reports, train
from tests.trainer.step.on_meta import META, updater_of
from trainer import Job, Loss


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += operation.namespace == "aten"
        return operation(*args, **kwargs or {})


def count(work):
    """Of its second call."""
    work()
    with Operations() as operations:
        work()
    return operations.count


def squares(model, batch):
    return Loss((model(batch[0]) - batch[1]).square().sum(), len(batch[0]))


def plain_step(model, batch, optimizer=None):
    squares(model, batch).total.backward()
    if optimizer:
        optimizer.step()
    model.zero_grad()


def job():
    """Logs the operations from its fifth forward pass to its sixth."""
    operations, runs = Operations(), []

    def loss(model, batch):
        if runs[0].step == 4:
            operations.__enter__()
        elif runs[0].step == 5:
            operations.__exit__(None, None, None)
            runs[0].log(operations=operations.count)
        return squares(model, batch)

    points = TensorDataset(torch.ones(100, 8), torch.ones(100, 8))
    return Job(model=lambda: nn.Linear(8, 8), train=lambda: points, loss=loss, setup=runs.append)


def test_a_whole_step_on_the_cpu_adds_at_most_ten_operations(tmp_path):
    """Release 080d4e2 added 21."""
    train(f"{__name__}:job", "--out", tmp_path, "--steps", 8, "--batch.size", 8, "--device", "cpu")
    model, batch = nn.Linear(8, 8), torch.ones(2, 8, 8).unbind()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    added = reports(tmp_path)[0]["job/operations"] - count(lambda: plain_step(model, batch, optimizer))
    assert 0 < added <= 10


def added_on_a_device(model, **options):
    updater, batch = updater_of(model, **options), torch.empty(2, 8, 8, device=META).unbind()
    return count(lambda: updater.update(squares, [batch], seed=0)) - count(lambda: plain_step(model, batch))


def test_an_update_on_a_device_adds_at_most_eight_operations():
    """Release 080d4e2 added 20."""
    assert 0 < added_on_a_device(nn.Linear(8, 8)) <= 8


def test_a_deeper_model_adds_no_more_operations():
    def model(depth):
        return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8))))

    options = {"fp16": True, "clip": 1.0, "decay": 0.9}
    assert added_on_a_device(model(1), **options) == added_on_a_device(model(6), **options)
