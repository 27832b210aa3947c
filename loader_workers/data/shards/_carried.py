"""What a run carries over an amendment, as checkpoints store it and as loaders are sent it."""

from typing import Any, NamedTuple

import numpy as np

from loader_workers.data.shards._layout import BEGUN, Begun, Leftover
from loader_workers.data.shards._mixing import Debt
from loader_workers.data.shards._outline import FileList, Leaf, StageOutline, dumps, loads
from loader_workers.plan.unread import Unread


class Carried(NamedTuple):
    leftover: Any
    """For `Partition.leftover`."""
    gone: list[tuple[Leaf, Debt]]
    """Files that have left, so that they repeat no row if they come back."""


def dump_carried(carried: Carried) -> bytes:
    return dumps([_plain(carried.leftover), [(leaf, _plain_debt(debt)) for leaf, debt in carried.gone]])


def load_carried(data: bytes) -> Carried:
    leftover, gone = loads(data)
    return Carried(_leftover(leftover), [(_leaf(*leaf), _debt(debt)) for leaf, debt in gone])


def _leaf(path: list[Any], stages: list[Any], files: list[Any]) -> Leaf:
    return Leaf(tuple(path), [StageOutline(*stage) for stage in stages], FileList(*files))


def _plain(leftover: Leftover | list[Debt]) -> Any:
    if not isinstance(leftover, Leftover):
        return list(map(_plain_debt, leftover))
    pieces = leftover.pieces.astype("<i8").tobytes()
    return {"touched": leftover.touched, "pieces": pieces, "begun": leftover.begun}


def _plain_debt(debt: Debt) -> Debt:
    return Debt(list(map(_plain, debt.passes)), debt.owed)


def _leftover(plain: Any) -> Leftover | list[Debt]:
    if isinstance(plain, list):
        return list(map(_debt, plain))
    pieces = np.frombuffer(plain["pieces"], "<i8").reshape(-1, BEGUN + 1)
    begun = [Begun(Unread(*unread), cut) for unread, cut in plain["begun"]]
    return Leftover(np.array(plain["touched"], np.int64), pieces, begun)


def _debt(plain: Any) -> Debt:
    return Debt(list(map(_leftover, plain[0])), plain[1])
