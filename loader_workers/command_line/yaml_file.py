"""Reading a `--config` file."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from loader_workers.errors import StokerError, reading

MAX_CONFIG_BYTES = 1 << 20
_MAX_CONFIG_NODES = 100_000


class TextLoader(yaml.BaseLoader):
    """Every scalar stays text until its option's type is known, so `no` and `007` survive."""

    def construct_scalar(self, node: Any) -> Any:
        """`~` means null in YAML. Left as text, it would be taken for the home folder."""
        return "null" if node.value == "~" and not node.style else super().construct_scalar(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_config(path: Path) -> dict[str, Any]:
    with reading(path), path.open("rb") as file:
        text = file.read(MAX_CONFIG_BYTES + 1)
    if len(text) > MAX_CONFIG_BYTES:
        raise StokerError(f"{path} is over {MAX_CONFIG_BYTES} bytes, which is too large for a config")
    try:
        document = yaml.load(text, TextLoader) or {}
    except RecursionError:
        raise StokerError(f"{path} is nested too deep") from None
    except yaml.reader.ReaderError as error:
        line = text.count(b"\n", 0, error.position) + 1
        raise StokerError(f"{path}, line {line}: not UTF-8 text ({error.reason})") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise StokerError(f"{path}, line {line}: {error.problem}") from None
    if not isinstance(document, dict):
        raise StokerError(f"{path} must hold lines of `option: value`")
    nodes: list[Any] = [document]
    for node in nodes:  # aliases can make a small file stand for a huge document
        if isinstance(node, dict | list):
            nodes.extend(node.values() if isinstance(node, dict) else node)
        if len(nodes) > _MAX_CONFIG_NODES:
            raise StokerError(f"{path} holds over {_MAX_CONFIG_NODES} values, which is too many for a config")
    return document


def flatten(document: Mapping[str, Any], known: Collection[str], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys. The value of a `known` key stays whole."""
    flat: dict[str, Any] = {}
    for name, value in document.items():
        key = prefix + name
        if isinstance(value, dict) and key not in known:
            add_once(flat, flatten(value, known, key + "."))
        elif value != "" or not any(one.startswith(key + ".") for one in known):  # else an empty section
            add_once(flat, {key: value})
    return flat


def add_once(options: dict[str, Any], more: Mapping[str, Any]) -> None:
    if twice := sorted(options.keys() & more.keys()):
        raise StokerError(f"{twice[0]} is given twice, by its dotted name and in its section")
    options.update(more)
