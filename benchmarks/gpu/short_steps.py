"""Steps so short that the host sets their pace: an MLP and a ResNet-18, each as a job and as plain loops."""

import itertools
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from benchmarks.gpu.loops import plain_loop, timed
from benchmarks.training.jobs import NEVER
from loader_workers import BatchQueue
from trainer import Job, Loss

_WORKERS, _CLASSES = 4, 10
_SHAPES = {"mlp": (784,), "resnet18": (3, 32, 32)}


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = (
            _convolution(inputs, outputs, 3, stride),
            _convolution(outputs, outputs, 3, 1),
        )
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


def _model(name: str, toy: bool) -> nn.Module:
    if name == "mlp":  # 1.86M parameters
        width = 8 if toy else 1024
        layers = [nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(width, _CLASSES))
    width = 2 if toy else 64
    model = nn.Sequential(_convolution(3, width, 3, 1), nn.ReLU(inplace=True))
    for growth in 1, 1, 2, 1, 2, 1, 2, 1:
        model.append(BasicBlock(width, width * growth, stride=growth))
        width *= growth
    return model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, _CLASSES)])


def _examples(name: str, toy: bool) -> TensorDataset:
    count = 64 if toy else 1 << 16
    return TensorDataset(torch.randn(count, *_SHAPES[name]), torch.randint(_CLASSES, (count,)))


def job(model: str = "mlp", toy: bool = False) -> Job:
    def loss(model: nn.Module, batch: list[Tensor]) -> Loss:
        inputs, labels = batch
        return Loss(F.cross_entropy(model(inputs), labels, reduction="sum"), len(labels))

    untimed = Job(model=lambda: _model(model, toy), train=partial(_examples, model, toy), loss=loss)
    return timed(untimed, toy, {"batch.size": 4 if toy else 256})


def _batches(source: str, examples: TensorDataset, options: Any, workers: int) -> Iterable[Any]:
    size, device = options["batch.size"], options["device"]
    if source in ("ready", "captured"):
        return itertools.repeat([tensor.to(device) for tensor in examples[:size]])
    if source == "BatchQueue":
        queue = BatchQueue(examples, size, shuffle=True, loaders=workers, device=device)
        return itertools.chain.from_iterable(itertools.repeat(queue))
    sampler = RandomSampler(examples, replacement=True, num_samples=NEVER)  # no stall between epochs
    loader = DataLoader(examples, size, sampler=sampler, num_workers=workers, pin_memory=device != "cpu")
    return ([tensor.to(device, non_blocking=True) for tensor in batch] for batch in loader)


def main(model: str, source: str, toy: bool) -> None:
    timed_job = job(model, toy)
    batches = _batches(source, _examples(model, toy), timed_job.defaults, 1 if toy else _WORKERS)
    plain_loop(timed_job, _model(model, toy), batches, captured=source == "captured")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3] == "True")
