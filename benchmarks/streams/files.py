"""The rows that the stream benchmarks read: 256 integers each, of which the first is the row's number."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.shard_files import tar_bytes

WIDTH, BATCH_SIZE, LOADERS = 256, 64, 2
_ROW_GROUP = 1000


def rows_of(file: int, count: int) -> np.ndarray:
    rows = np.random.default_rng(file).integers(0, 50_000, (count, WIDTH), np.int32)
    rows[:, 0] = range(file * count, (file + 1) * count)
    return rows


def write(folder: Path, suffix: str, files: int, count: int) -> Path:
    """`count` rows in each file."""
    folder.mkdir(parents=True)
    for file in range(files):
        rows, path = rows_of(file, count), folder / f"{file:05}.{suffix}"
        if suffix == "tar":
            path.write_bytes(tar_bytes((f"{row[0]}.tokens", row.tobytes()) for row in rows))
        else:
            pq.write_table(pa.table({"tokens": list(rows)}), path, row_group_size=_ROW_GROUP)
    return folder


def from_tar(row: dict) -> np.ndarray:
    return np.frombuffer(row["tokens"], np.int32)


def collate_tar_rows(rows: list[dict]) -> np.ndarray:
    return np.stack([from_tar(row) for row in rows])
