"""The two extensions that docs/contributing.md shows: a part of the checkpoint, and a parallel mode."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from loader_workers import StokerError
from tests.harness import Started, same_weights, train
from trainer.main import main
from trainer.parallel.ddp import DataParallel
from trainer.parallel.modes import MODES
from trainer.ranks.group import Group
from trainer.ranks.rendezvous import RankInfo
from trainer.state import Purpose, TrainState
from trainer.stateful import Mismatch, Stateful

ALONE = Group(RankInfo(), dist.HashStore())
