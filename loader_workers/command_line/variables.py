"""Options from `STOKER_*` environment variables."""

import os
import re
from collections.abc import Collection

from loader_workers.credentials import names_secret
from loader_workers.errors import StokerError, suggest

_PREFIX = "STOKER_"
_OF_LAUNCH_FILES = re.compile(
    r"STOKER_(JOB|OPTIONS|RUN|CODE|DATA|RANKS|WORKERS|KEYS|GPUS_\d|GRAFANA_PORT|PROMETHEUS_PORT)"
)
"""The Compose files and the Slurm script read these variables, and the same shell may start a run."""


def variable_for(key: str) -> str:
    return _PREFIX + key.upper().replace(".", "__")


def from_environment(known: Collection[str]) -> dict[str, str]:
    given = _variables()
    return {key: given[name] for key in known if (name := variable_for(key)) in given}


def refuse_unknown_variables(known: Collection[str]) -> None:
    """A secret's variable is allowed even if this job does not take it, since a shell exports it once."""
    names = [variable_for(key).removeprefix(_PREFIX) for key in known]
    for variable in _variables():
        name = variable.removeprefix(_PREFIX)
        is_for_another_job = name.startswith("JOB__") and names_secret(name.removeprefix("JOB__"))
        if not (name in names or is_for_another_job or _OF_LAUNCH_FILES.fullmatch(variable)):
            hint = suggest(name.upper(), names).replace("mean ", f"mean {_PREFIX}")
            raise StokerError(f"the variable {variable} names no option, so rename or unset it{hint}")


def _variables() -> dict[str, str]:
    """The `STOKER_*` variables, less those that Kubernetes sets for a Service whose name begins so."""
    ours = {name: value for name, value in os.environ.items() if name.startswith(_PREFIX)}
    services = [name.removesuffix("SERVICE_HOST") for name in ours if name.endswith("_SERVICE_HOST")]
    links = tuple(service + kind for service in services for kind in ("SERVICE_", "PORT"))
    return {name: value for name, value in ours.items() if not name.startswith(links)}
