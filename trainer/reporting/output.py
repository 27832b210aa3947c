"""Keeps a closed pipe or terminal from ending a run, whether Stoker or the job prints."""

import io
import os
import sys
from typing import Any


class _Output(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())  # for C code and child processes too
            return len(data)


def discard_output_once_closed() -> None:
    for name in "stdout", "stderr":
        stream = getattr(sys, name)
        if stream is None:  # it was closed from the start
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        elif stream is getattr(sys, f"__{name}__"):  # and not a stream that a notebook has put in its place
            stream.flush()
            file = io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False))
            unbuffered = stream.line_buffering or stream.write_through
            setattr(sys, name, io.TextIOWrapper(file, stream.encoding, stream.errors, None, unbuffered))
