"""What a shard's name says of its format."""

import re

from loader_workers.errors import StokerError

SHARD = re.compile(r"\.(?:(tar|jsonl|ndjson|json)(?:\.(gz|zst)(?:ip|d)?)?|(parquet|parq|pq|tgz))$", re.I)
OTHER_COMPRESSION = re.compile(
    r"\.(?:(?:tar|jsonl|ndjson|json|parquet)\.(?:bz2|bzip2|xz|lzma|lz4|lzo|lz|br|snappy|sz|z|zip|7z)"
    r"|parquet\.(?:gz|gzip|zst|zstd)|tbz2?|txz|tzst)$",
    re.I,
)
RULE = "a shard's name ends in .parquet, or in .tar or .jsonl with or without .gz or .zst"
ARROW = (
    "is in Arrow format, as `save_to_disk` of `datasets` writes it; "
    "convert it with load_from_disk(folder).to_parquet(file), for each split"
)
_FORMATS = {"tar": "tar", "tgz": "tar", "parquet": "Parquet", "parq": "Parquet", "pq": "Parquet"}


def format_and_compression(url: str) -> tuple[str, str]:
    if not (match := SHARD.search(url)):
        if url.endswith(".arrow"):
            raise StokerError(f"{url} {ARROW}")
        if other := OTHER_COMPRESSION.search(url):
            raise StokerError(
                f"{url}: {other[0]} files cannot be read; {RULE}. Unpack or rename it, or use a glob"
            )
        raise StokerError(f"{url} is of no known format; {RULE}")
    suffix = (match[1] or match[3]).lower()
    return _FORMATS.get(suffix, "JSONL"), "gz" if suffix == "tgz" else (match[2] or "").lower()
