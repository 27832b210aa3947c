"""A job on the JSONL file at a URL, read as `Shards`, or by index with a request for each example."""

import urllib.request

import torch

from loader_workers.data.shards import Shards
from trainer import Job, Loss


class Requested(torch.utils.data.Dataset):
    def __init__(self, url):
        self.url = url

    def __len__(self):
        return 8

    def __getitem__(self, index):
        request = urllib.request.Request(self.url, headers={"Range": f"bytes={index}-{index}"})
        with urllib.request.urlopen(request) as response:
            return torch.tensor([float(response.read()[0])])


def job(url: str, indexed: bool = False) -> Job:
    def train():
        return Requested(url) if indexed else Shards(url).map(lambda row: torch.tensor([float(row["id"])]))

    return Job(
        model=lambda: torch.nn.Linear(1, 1),
        train=train,
        loss=lambda model, batch: Loss(model(batch).abs().sum(), count=len(batch)),
    )
