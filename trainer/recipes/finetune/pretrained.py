"""What the run takes from the pretrained model: its small files, which checkpoints keep, and its weights."""

import json
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.utils import cached_file
from transformers.utils.logging import disable_progress_bar

from loader_workers.data.text import read_lines
from trainer import StokerError

Files = Mapping[str, bytes]
"""The config, generation config and tokenizer, as compressed files by name."""

NO_TEMPLATE = "none"
_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def locate(model: str) -> str:
    """A folder's absolute path, or the name on the hub."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if folder.exists() or model.startswith(("/", ".", "~")):
            raise StokerError(f"--job.model {model} is not a folder")
        return model
    if not (folder / "config.json").exists():
        is_adapter = (folder / "adapter_config.json").exists()
        hint = "; it is an adapter, so export it with --job.merge true" if is_adapter else ""
        raise StokerError(f"--job.model {model} has no config.json{hint}")
    return str(folder.absolute())


def fetch_files(source: str, chat_template: str | None) -> dict[str, bytes]:
    with _loading(source):
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        _check_config(config, source)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise StokerError(
            f"{source} has no tokenizer that gives character offsets; it needs a tokenizer.json"
        )
    if chat_template == NO_TEMPLATE:
        tokenizer.chat_template = None
    elif chat_template:
        tokenizer.chat_template = "\n".join(read_lines(Path(chat_template).expanduser()))
    generation = GenerationConfig.from_model_config(config)
    with suppress(OSError):  # the file is optional
        generation = GenerationConfig.from_pretrained(source)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        generation.to_json_file(Path(folder, "generation_config.json"))
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): zlib.compress(path.read_bytes()) for path in paths}


def open_tokenizer(files: Files) -> Any:
    with _unpacked(files) as folder:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def open_configs(files: Files) -> tuple[Any, GenerationConfig]:
    with _unpacked({name: files[name] for name in ("config.json", "generation_config.json")}) as folder:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return config, GenerationConfig.from_pretrained(folder)


def read_weights(source: str) -> dict[str, Tensor]:
    """Uses `from_pretrained`, which renames old keys and ties weights. In the files' dtype it only mmaps."""
    disable_progress_bar()
    with _loading(source):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source,
            dtype=_stored_dtype(source),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    stored, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers has given them random values
        raise StokerError(f"{source} lacks {len(missing)} of the model's weights, such as {missing[0]}")
    return stored.state_dict()


def _stored_dtype(source: str) -> torch.dtype:
    """The dtype in the weight files. The config's dtype may be narrower, and would round the weights."""
    try:
        names = {"model.safetensors"}
        cached_file(source, "model.safetensors")
    except OSError:
        try:
            index = cached_file(source, "model.safetensors.index.json")
        except OSError:
            raise StokerError(f"{source} has no model.safetensors, and other formats are not read") from None
        names = set(json.loads(Path(str(index)).read_text())["weight_map"].values())
    found = set()
    for name in sorted(names):
        with safe_open(str(cached_file(source, name)), "pt") as file:
            found |= {_FLOATS.get(file.get_slice(key).get_dtype()) for key in file.keys()}  # noqa: SIM118
    floats = [one for one in found if one]
    return floats[0] if len(floats) == 1 else torch.float32


def _check_config(config: Any, source: str) -> None:
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise StokerError(f"{source} is a {config.model_type} model, which is not a causal language model")
    if getattr(config, "quantization_config", None):
        raise StokerError(f"{source} is quantized; give the model in floating point")
    if getattr(config.get_text_config(), "output_router_logits", False):
        raise StokerError(
            f"{source} asks for a load-balancing loss, which this recipe does not add; "
            "set output_router_logits to false in its config.json"
        )


@contextmanager
def _loading(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        where = "" if Path(source).is_dir() else ", which is not a folder here, from the hub"
        raise StokerError(f"cannot load --job.model {source}{where}: {error}") from None


@contextmanager
def _unpacked(files: Files) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            path = Path(folder, name)
            if not path.resolve().is_relative_to(Path(folder).resolve()):
                raise StokerError(f"the checkpoint names a file outside the model's folder: {name}")
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(zlib.decompress(content))
        yield folder
