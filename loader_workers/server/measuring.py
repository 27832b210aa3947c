"""A loader's share of the pass that `Stream.measure` makes over a data set."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from loader_workers.errors import BadRow, StokerError, explain
from loader_workers.protocol.messages import Permit
from loader_workers.store.retries import is_transient

_PROBLEM_CHARACTERS = 1000


def measure_examples(
    measure: Callable[[int], Mapping[str, int]], permit: Permit, on_progress: Callable[[], object]
) -> dict[str, Any]:
    """A bad example keeps its place in the plan with the length 1, and is skipped when its batch is built."""
    lengths, totals, problems = [], Counter[str](), []
    for example in permit.examples:
        on_progress()
        try:
            counts = measure(example)
        except Exception as error:
            is_bad_row = isinstance(error, BadRow)
            if not is_bad_row and (isinstance(error, StokerError) or is_transient(error)):
                raise  # it is no fault of this example
            lengths.append(1)
            problem = explain(error) if is_bad_row else f"example {example}: {explain(error)}"
            problems.append(problem[:_PROBLEM_CHARACTERS])
            continue
        length = counts.get("length") if isinstance(counts, Mapping) else None
        if not isinstance(length, int | np.integer) or not 0 <= length < 2**32:
            raise StokerError(
                f"the measure of {permit.stream} must give a dict whose `length` is a whole number from 0 "
                f"up, not {counts!r:.60}"
            )
        lengths.append(length)
        for name, count in counts.items():
            totals[name] += int(count)
    return {"lengths": np.array(lengths, np.uint32), "totals": dict(totals), "problems": problems}
