"""Writers of small shards in each format, and ways to read them all."""

import gzip
import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from loader_workers.data.shards._base import Partition
from loader_workers.errors import BadRow

SUFFIXES = ["tar", "tar.gz", "parquet", "jsonl", "jsonl.gz", "jsonl.zst"]


def tar_bytes(members, format=tarfile.USTAR_FORMAT):
    """`members` are pairs of a name and bytes, or `TarInfo`s."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as tar:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size = len(member[1])
                tar.addfile(info, io.BytesIO(member[1]))
    return buffer.getvalue()


def write_shard(path, ids, pad=20, group_rows=10):
    """Rows with an `id` and a `text` of about `pad` bytes, in the format that the name says."""
    rows = [{"id": id, "text": "x" * (pad + id % 7)} for id in ids]
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        table = pa.Table.from_pylist(rows, pa.schema({"id": pa.int64(), "text": pa.string()}))
        pq.write_table(table, path, row_group_size=group_rows)
        return path
    if ".tar" in path.name:
        data = tar_bytes((f"{row['id']}.{name}", str(row[name]).encode()) for row in rows for name in row)
    else:
        data = "".join(json.dumps(row) + "\n" for row in rows).encode()
    path.write_bytes({".gz": gzip.compress, ".zst": zstandard.compress}.get(path.suffix, bytes)(data))
    return path


def write_shards(folder, suffix, counts, **how):
    """Files with these numbers of rows, whose ids count up from 0."""
    for number, count in enumerate(counts):
        first = sum(counts[:number])
        write_shard(folder / f"{number:03}.{suffix}", range(first, first + count), **how)
    return folder


def drain(rows):
    """All that is left, with each `BadRow` in its place."""
    found = []
    while True:
        try:
            found.append(next(rows))
        except BadRow as error:
            found.append(error)
        except StopIteration:
            return found


def epoch(shards, partitions=1, seed=0):
    return [row for n in range(partitions) for row in drain(shards.open(Partition(n, partitions, seed)))]


def ids(rows):
    return [int(row["id"]) for row in rows]
