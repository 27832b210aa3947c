"""Checks that a loader serves the data that this run expects."""

from collections.abc import Mapping
from typing import Any

from loader_workers.errors import differences
from loader_workers.plan.identity import same_code
from loader_workers.protocol import messages
from loader_workers.protocol.messages import Hello
from loader_workers.spec import DataSpec

_HERE, _THERE = "in this run", "on the loader"
_COLLATE_DETAILS = ("collate_code", "collate_settings")


def comparable(streams: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Descriptions of streams without the collate function's details, for which a known batch stands in."""
    return {
        name: {key: value for key, value in description.items() if key not in _COLLATE_DETAILS}
        for name, description in streams.items()
    }


def mismatches(hello: Hello, spec: DataSpec, expected: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Why a loader's batches would not be the ones that this run needs."""
    here, there = _HERE, _THERE
    if hello.protocol != messages.PROTOCOL:
        return differences(
            {"the protocol version": messages.PROTOCOL}, {"the protocol version": hello.protocol}, here, there
        )
    if hello.error:
        return [hello.error]
    if spec.job and hello.job != spec.job:
        return differences({"the job": spec.job}, {"the job": hello.job}, here, there)
    found = differences(spec.options, hello.options, here, there) if spec.job else []
    for name in spec.streams:
        if name not in hello.streams:
            found.append(f"it has no stream {name}")
        elif name in expected:
            found += [f"{name}'s {one}" for one in _differences(expected[name], hello.streams[name])]
    return found


def _differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """A detail of the collate function is compared only if both sides give it."""
    keys = [key for key in ours if key not in _COLLATE_DETAILS]
    found = differences(
        {key: ours[key] for key in keys}, {key: theirs.get(key) for key in keys}, _HERE, _THERE
    )
    if not found and not same_code(ours.get("collate_code", ""), theirs.get("collate_code", "")):
        return ["collate function has other code on the loader; restart it, or turn check_batches off"]
    if not found and "collate_settings" in ours and "collate_settings" in theirs:
        settings = differences(ours["collate_settings"], theirs["collate_settings"], _HERE, _THERE)
        return [f"collate function's {one}" for one in settings]
    return found
