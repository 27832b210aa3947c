"""What the run takes from the pretrained model: its small files, which checkpoints keep, and its weights."""

import json
import math
import re
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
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
_VOCABULARY = re.compile(r"(embed_tokens|embed_in|embed_out|embeddings?|wte|lm_head)\.weight$")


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


def fetch(source: str, chat_template: str | None) -> tuple[Any, GenerationConfig, Any]:
    """The config, the generation config and the tokenizer."""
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
    return config, generation, tokenizer


def pack_files(config: Any, generation: GenerationConfig, tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        generation.to_json_file(Path(folder, "generation_config.json"))
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): zlib.compress(path.read_bytes(), 1) for path in paths}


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


def vocabulary_rows(source: str, size: int, rows: Sequence[int]) -> tuple[torch.dtype, list[Tensor]]:
    """The dtype of most weights, and these rows of the embedding and of any untied output layer.

    It fetches only the files that hold those two, since a loader host has no use for the others.
    """
    files, matrices, sizes = _weight_files(source), [], Counter[torch.dtype]()
    wanted = {file for key, file in files.items() if _VOCABULARY.search(key)} or {min(files.values())}
    for name in sorted(wanted):
        with _loading(source), safe_open(str(cached_file(source, name)), "pt") as file:
            for key in file.keys():  # noqa: SIM118
                stored = file.get_slice(key)
                if dtype := _FLOATS.get(stored.get_dtype()):
                    sizes[dtype] += math.prod(shape := stored.get_shape())
                    if rows and _VOCABULARY.search(key) and len(shape) == 2 and shape[0] == size:
                        matrices.append(torch.cat([stored[row : row + 1] for row in rows]))
    return max(sizes, key=sizes.__getitem__, default=torch.float32), matrices


def _weight_files(source: str) -> dict[str, str]:
    """Each weight's file. A model in one file has one entry, with no key."""
    with suppress(OSError):
        cached_file(source, "model.safetensors")
        return {"": "model.safetensors"}
    try:
        index = cached_file(source, "model.safetensors.index.json")
    except OSError:
        raise StokerError(f"{source} has no model.safetensors, and other formats are not read") from None
    return json.loads(Path(str(index)).read_text())["weight_map"]


def _stored_dtype(source: str) -> torch.dtype:
    """The dtype in the weight files. The config's dtype may be narrower, and would round the weights."""
    found = set()
    for name in sorted(set(_weight_files(source).values())):
        with safe_open(str(cached_file(source, name)), "pt") as file:
            found |= {_FLOATS.get(file.get_slice(key).get_dtype()) for key in file.keys()}  # noqa: SIM118
    floats = [one for one in found if one]
    return floats[0] if len(floats) == 1 else torch.float32


def _check_config(config: Any, source: str) -> None:
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise StokerError(f"{source} is a {config.model_type} model, which is not a causal language model")
    if getattr(config, "quantization_config", None):
        raise StokerError(f"{source} is quantized; give the model in floating point")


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
