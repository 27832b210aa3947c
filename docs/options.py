"""Writes reference/options.md from the options' own docstrings: `make docs`."""

from dataclasses import is_dataclass
from pathlib import Path

from docstring_parser import parse

from loader_workers.options import HostOptions
from trainer.options import RunOptions

PAGE = Path(__file__).parent / "reference/options.md"
HEAD = """\
# Options

<!-- Written by `make docs` from the docstrings in the code. -->

```
torchrun --nproc_per_node=4 -m trainer.main [JOB] [options]    JOB: an installed name, or module:function
python -m trainer.main [JOB] [options]                         one rank
python -m loader_workers JOB [options]                         a loader host
```

An option is a flag (`--batch.size 64`), a variable (`STOKER_BATCH__SIZE=64`) or a key in the YAML file given
to `--config`, nested or dotted. Flags beat variables, which beat the file, which beats the job's defaults.
The file's key `name` names the job. A run's `config.yaml` is such a file. `null` unsets an option.

These are errors: an unknown flag, key or `STOKER_*` variable (apart from another job's secret, and those of the [launch files](cluster.md) and of
Kubernetes' Services); an empty value, unless a job's option takes text; a word such as `false` or `None` in place of a path,
a URL or a project; and a URL that has lost a slash. To name a folder `false`, write `./false`.

`JOB --help` also lists the job's own `--job.*` options. `--hooks.NAME` sets the cadence of a job's hook.
Reports, validation, hooks and a checkpoint also happen at the end of a run.

A run that [resumes](resuming.md#options) remembers its options, apart from those that say where it runs.
"""
HOST = """\
It also takes the job's `--job.*` options, `--metrics.*`, `--loaders.hang_seconds` and `--loaders.reissue_seconds`.
It can read the ranks' `--config` file, and then leaves that file's `metrics.port` to them.
"""
TAIL = """\
## The `stoker` command

`RUN` is a run's folder (meaning its best checkpoint, else its newest) or one checkpoint. `predict`, `evaluate` and `export` also take
a [mirror's](mirror.md) URL. For a job that is not installed, `replay`, `predict`, `evaluate` and `export --to` need `--job module:function`. They take `--job.*` options, and the first three `--device`.

| command | what it does |
| --- | --- |
| `stoker predict RUN` | Writes one line for each line of standard input. A line break in an answer is written as `\\n`. |
| `stoker evaluate RUN` | Prints validation and test results as JSON. On several ranks: `torchrun -m launch evaluate RUN`. |
| `stoker export RUN [FILE] [--raw]` | Writes the weights, averaged if the run kept an average, as safetensors. |
| `stoker export RUN --to DIR [--raw]` | Fills a new or empty folder through [the job's `export`](jobs.md#exporting), or else with `model.safetensors`. |
| `stoker replay RUN --step N` | [Takes that step again](debugging.md#stoker-replay), and prints what happened in it. |
| `stoker status [RUN or URL]` | Says how a run is doing and what holds it back. The URL is a rank's, for its metrics. |
| `stoker keygen [DIR]` | Makes the keys for loader hosts beyond loopback. Keys that exist are kept. |

The exit status is 0 for a run that finished or met its `--time_limit`, 1 after an error or with an [incomplete mirror](mirror.md#ending), and 128 plus the signal's number for a run that saved
and stopped on SIGINT, SIGTERM or SIGHUP.
"""


def section(options: object, prefix: str = "", note: str = "") -> str:
    doc = parse(type(options).__doc__ or "")
    title, _, rest = (doc.short_description or "").partition(". ")
    rows = ["| option | default | meaning |", "| --- | --- | --- |"]
    for parameter in doc.params:
        default = getattr(options, parameter.arg_name)
        shown = "" if default is None else f"`{str(default).lower()}`"
        hint = str(type(options).__annotations__[parameter.arg_name])
        choices = hint.partition("Literal[")[2].partition("]")[0].replace("'", "`")
        listed = f" One of {choices}." if choices and "int" not in hint.partition("Literal")[0] else ""
        meaning = " ".join((parameter.description or "").split()) + listed
        rows.append(f"| `--{prefix}{parameter.arg_name}` | {shown} | {meaning} |")
    return "\n\n".join(filter(None, [f"## {title.rstrip('.')}", rest, note.strip(), "\n".join(rows)])) + "\n"


def page() -> str:
    parts = [section(one, f"{name}.") for name, one in vars(RunOptions()).items() if is_dataclass(one)]
    return "\n".join([HEAD, section(RunOptions()), *parts, section(HostOptions(), note=HOST), TAIL])


if __name__ == "__main__":
    PAGE.write_text(page())
