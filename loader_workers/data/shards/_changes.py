"""Says how two outlines of a stream differ, for a refusal and for the record of an amendment."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from loader_workers.data.shards._matching import (
    follow_moves,
    matching_files,
    matching_leaves,
    rewritten_files,
)
from loader_workers.data.shards._outline import (
    FilesOutline,
    Leaf,
    MixOutline,
    Outline,
    Path,
    StageOutline,
    leaves,
)

_LISTED = 5


def describe_changes(old: Outline, new: Outline) -> Iterator[str]:
    before = follow_moves(list(leaves(old)), now := list(leaves(new)))
    pairs = matching_leaves(before, now)
    for was, leaf in enumerate(before):
        if was not in pairs.values():
            yield f"{leaf.title or 'its only source'} is removed"
    for at, leaf in enumerate(now):
        if at not in pairs:
            yield f"{leaf.title or 'its only source'} is added, with {_files(leaf.files.urls)}"
            continue
        earlier = before[pairs[at]]
        found = [*_of_files(earlier, leaf), *_of_stages(earlier.stages, leaf.stages)]
        found += _of_options(_options(old, earlier.path), _options(new, leaf.path))
        yield from (f"{leaf.title}: {phrase}" if leaf.path else phrase for phrase in found)
    yield from _of_mixes(old, new)
    if [pairs[at] for at in sorted(pairs)] != sorted(pairs.values()):
        yield "the sources are in another order"


def _of_mixes(old: Outline, new: Outline) -> Iterator[str]:
    if isinstance(new, FilesOutline):
        yield from ["there is no mix now"] * isinstance(old, MixOutline)
    elif isinstance(old, FilesOutline):
        yield f"the weights are {_weights(new)}"
    else:
        if _numbers(new) != _numbers(old):
            yield f"the weights are {_weights(new)}, and were {_weights(old)}"
        if new.epoch != old.epoch:
            yield f"the mix's epoch is {new.epoch} and was {old.epoch}"


def _options(outline: Outline, path: Path) -> Mapping[str, Any]:
    if isinstance(outline, FilesOutline):
        return outline.options
    return _options(outline.sources[outline.names.index(path[0])], path[1:])


def _of_options(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [f"{key} is {new[key]!r} and was {old[key]!r}" for key in old if old[key] != new[key]]


def _of_files(old: Leaf, new: Leaf) -> Iterator[str]:
    before, now = old.files, new.files
    places = matching_files(before, now)
    kept = set(places.values())
    if added := [url for at, url in enumerate(now.urls) if at not in kept]:
        yield f"{_files(added)} added"
    if removed := [url for at, url in enumerate(before.urls) if at not in places]:
        yield f"{_files(removed)} removed"
    if rewritten := [before.urls[at] for at in rewritten_files(before, now, places)]:
        yield f"{_files(rewritten)} rewritten"
    if [places[at] for at in sorted(places)] != sorted(kept):
        yield "the files are in another order"


def _files(urls: Sequence[str]) -> str:
    more = f" and {len(urls) - _LISTED:,} more" * (len(urls) > _LISTED)
    return f"{len(urls):,} file{'s' * (len(urls) > 1)} ({', '.join(urls[:_LISTED])}{more})"


def _of_stages(old: list[StageOutline], new: list[StageOutline]) -> Iterator[str]:
    if [stage[:2] for stage in old] != [stage[:2] for stage in new]:
        ours, theirs = ("".join(map(_call, stages)) or "none" for stages in (new, old))
        yield "it has another tokenizer" if ours == theirs else f"the stages are {ours}, and were {theirs}"
    else:
        changed = (now.kind for was, now in zip(old, new, strict=True) if not now.is_like(was))
        yield from (f"its {kind} has another function" for kind in changed)


def _call(stage: StageOutline) -> str:
    """Without a tokenizer's fingerprint."""
    overlap = ", overlap=True" if stage.kind == "pack" and stage.arguments[1] else ""
    return f".{stage.kind}({''.join(map(str, stage.arguments[:1]))}{overlap})"


def _numbers(outline: Outline) -> object:
    """A mix's weights without the names, which may change freely."""
    return isinstance(outline, MixOutline) and (outline.weights, list(map(_numbers, outline.sources)))


def _weights(mix: MixOutline) -> str:
    parts = []
    for name, weight, source in zip(mix.names, mix.weights, mix.sources, strict=True):
        inner = f" of {_weights(source)}" if isinstance(source, MixOutline) else ""
        parts.append(f"{name} " * isinstance(name, str) + f"{weight:.10g}{inner}")
    return f"[{', '.join(parts)}]"
