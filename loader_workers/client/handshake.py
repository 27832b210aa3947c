"""Checks that a loader serves the data that this run expects."""

from collections.abc import Mapping
from typing import Any

from loader_workers.errors import differences
from loader_workers.protocol import messages
from loader_workers.protocol.messages import Hello
from loader_workers.stream import DataSpec


def mismatches(hello: Hello, spec: DataSpec, expected: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Why a loader's batches would not be the ones that this run needs."""
    here, there = "in this run", "on the loader"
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
            theirs = {key: hello.streams[name].get(key) for key in expected[name]}
            found += [f"{name}'s {phrase}" for phrase in differences(expected[name], theirs, here, there)]
    return found
