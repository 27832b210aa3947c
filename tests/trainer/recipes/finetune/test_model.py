"""The recipe's model and loss beside plain transformers."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.trainer.recipes.finetune.tiny import (
    WORDS,
    chat,
    chats,
    opened,
    plain_batch,
    save_model,
    write_rows,
)
from trainer import StokerError
from trainer.config.inherit import inherited
from trainer.recipes.finetune import DEFAULTS, job
from trainer.recipes.finetune.attention import check_attention
from trainer.recipes.finetune.batches import pack, pad
from trainer.recipes.finetune.cutting import Example

ROWS = chats(8)
KINDS = {
    "llama": {"tie_word_embeddings": True},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 1.0, "sliding_window": 8},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "mixtral": {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}
CPU = torch.device("cpu")


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "chats.jsonl", ROWS)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [{}, {"pack": True, "activation_checkpointing": True}, {"lora_rank": 2}, {"lora_rank": 2, "pack": True}],
    ids=lambda options: "-".join(options) or "plain",
)
def test_loss_and_gradients_are_those_of_plain_transformers(tmp_path, data, kind, options):
    folder = save_model(tmp_path / "model", kind, **KINDS[kind])
    with opened(folder, data, **options) as (recipe, examples, known):
        batch = recipe.train.collate([examples[index] for index in range(len(ROWS))])
    ours, plain = recipe.model(known), AutoModelForCausalLM.from_pretrained(folder)
    assert (len(getattr(batch, "batch", batch).ids) < len(ROWS)) == ("pack" in options)
    if "lora_rank" in options:
        targets = [f"{part}_proj" for part in "qkvo"] if kind == "mixtral" else "all-linear"
        rows = [1, 2] if plain.config.tie_word_embeddings else {"embed_tokens": [1, 2], "lm_head": [1, 2]}
        config = LoraConfig(r=2, lora_alpha=4, target_modules=targets, trainable_token_indices=rows)
        plain = get_peft_model(plain, config)
        for name, parameter in ours.named_parameters():
            if ".lora_" in name:
                assert parameter.any() == (".lora_A." in name)
                plain.get_parameter(name).data = parameter.data.normal_(std=0.1).clone()
    check_attention(ours, CPU, "pack" in options)

    loss, expected = (
        recipe.loss(ours, batch),
        plain(**plain_batch(AutoTokenizer.from_pretrained(folder), ROWS)),
    )
    torch.testing.assert_close(loss.total / loss.count, expected.loss)
    (loss.total / loss.count).backward()
    expected.loss.backward()
    torch.testing.assert_close(*({k: one.grad for k, one in m.named_parameters()} for m in (ours, plain)))


@pytest.mark.parametrize(("in_config", "option"), [(False, None), (False, True), (True, False)])
def test_the_option_overrides_the_configs_load_balancing(tmp_path, data, in_config, option):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [0]}
    settings = experts | {"output_router_logits": in_config, "router_aux_loss_coef": 0.5}
    with opened(
        folder := save_model(tmp_path / "model", "qwen3_moe", **settings), data, balancing=option
    ) as made:
        recipe, examples, known = made
        loss = recipe.loss(recipe.model(known), pack([examples[index] for index in range(len(ROWS))]))
    batch = plain_batch(AutoTokenizer.from_pretrained(folder), ROWS)
    expected = AutoModelForCausalLM.from_pretrained(folder)(**batch, output_router_logits=bool(option))
    torch.testing.assert_close(loss.total / loss.count, expected.loss)


def test_the_same_chats_in_every_form_and_format_give_the_same_loss(tmp_path):
    folder, pairs = save_model(tmp_path / "model"), [*WORDS.items()]
    forms = {
        "messages": lambda *pair: {"messages": chat(*pair)},
        "prompt": lambda question, answer: {"prompt": question, "completion": answer},
        "alpaca": lambda question, answer: {
            "instruction": question,
            "input": "",
            "output": answer,
            "text": "a",
        },
        "sharegpt": lambda question, answer: {
            "conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
        },
    }
    writers = {
        "jsonl.zst": lambda table, path: table.to_json(path, orient="records", lines=True),
        "json": lambda table, path: table.to_json(path, orient="records", indent=1),
        "csv": pandas.DataFrame.to_csv,
        "parquet": pandas.DataFrame.to_parquet,
    }
    batch = plain_batch(AutoTokenizer.from_pretrained(folder), [{"messages": chat(*pair)} for pair in pairs])
    expected = AutoModelForCausalLM.from_pretrained(folder)(**batch).loss
    for (name, form), (suffix, write) in itertools.product(forms.items(), writers.items()):
        write(pandas.DataFrame([form(*pair) for pair in pairs]), data := tmp_path / f"{name}.{suffix}")
        with opened(folder, data) as (recipe, examples, known):
            loss = recipe.loss(recipe.model(known), pad([examples[index] for index in range(len(examples))]))
        torch.testing.assert_close(loss.total / loss.count, expected, msg=str(data))


def change_rows(folder, change):
    weights = {key: one.clone() for key, one in load_file(folder / "model.safetensors").items()}
    change(weights["lm_head.weight"])
    save_file(weights, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("eos", "change", "option", "rows"),
    [
        (0, str, None, [1, 2]),
        (2, str, None, []),
        (2, lambda head: head[2].zero_(), None, [1, 2]),
        (2, lambda head: head[1].copy_(head[0]), None, [1]),
        (2, str, True, [1, 2]),
        (0, str, False, []),
    ],
    ids=["base", "chat model", "decayed stop", "twin rows", "asked for", "turned off"],
)
def test_lora_trains_the_templates_tokens_where_they_need_it(tmp_path, data, eos, change, option, rows):
    change_rows(folder := save_model(tmp_path / "model", eos_token_id=eos), change)
    with opened(folder, data, lora_rank=2, train_tokens=option) as (recipe, _, known):
        trained = recipe.model(known).peft_config["default"].trainable_token_indices
    assert trained == ({"model.embed_tokens": rows, "lm_head": rows} if rows else None)


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=12))
def test_packing_keeps_every_target_and_never_makes_a_batch_larger(lengths):
    examples = [
        Example(np.full(length, number), np.array([length - 1]), np.array([number]), False)
        for number, length in enumerate(lengths)
    ]
    packed = pack(examples)
    assert packed.ids.numel() <= pad(examples).ids.numel()
    assert sorted(packed.targets.tolist()) == list(range(len(lengths)))
    assert packed.ids.flatten()[packed.places].tolist() == packed.targets.tolist()
    assert packed.positions.flatten()[packed.places].tolist() == [lengths[one] - 1 for one in packed.targets]


def test_a_model_that_lets_packed_examples_mix_is_refused(tmp_path, data):
    with opened(save_model(tmp_path / "model", "bloom"), data) as (recipe, _, known):
        model = recipe.model(known)
    check_attention(model, CPU, packed=False)
    with pytest.raises(StokerError, match="bloom model does not keep packed examples apart"):
        check_attention(model, CPU, packed=True)


def test_a_model_that_sees_later_tokens_is_refused(tmp_path, data):
    with opened(save_model(tmp_path / "model", "bert"), data) as (recipe, _, known):
        model = recipe.model(known)
    with pytest.raises(StokerError, match="bert model attends to later tokens"):
        check_attention(model, CPU, packed=False)


def test_pretrained_weights_stay_in_their_files_until_they_are_copied(tmp_path, data):
    folder = save_model(tmp_path / "model", dtype=torch.bfloat16)
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder, max_shard_size="20KB")
    (folder / "model.safetensors").unlink(missing_ok=True)
    with opened(folder, data, lora_rank=2, base_dtype="bf16", train_tokens=False) as (recipe, _, known):
        values = dict(recipe.model.weights(recipe.model.make_empty(known), known))
    maps = [
        line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    ]
    mapped = [range(*(int(edge, 16) for edge in area.split("-"))) for area in maps]
    for name, parameter in recipe.model(known).named_parameters():
        is_base = ".lora_" not in name
        assert any(values[name].data_ptr() in area for area in mapped) == is_base
        assert parameter.dtype == (torch.bfloat16 if is_base else torch.float32)


def test_weights_are_not_rounded_to_the_type_that_the_config_names(tmp_path, data):
    folder = save_model(tmp_path / "model")
    change_config(folder, dtype="bfloat16")
    with opened(folder, data) as (recipe, _, known):
        weights = recipe.model(known).state_dict()
    torch.testing.assert_close(weights, load_file(folder / "model.safetensors"), rtol=0, atol=0)


def change_config(folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({k: one.clone() for k, one in weights.items() if k != "model.norm.weight"}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (drop_a_weight, {}, "lacks 1 of the model's weights, such as model.norm.weight"),
        (lambda folder: change_config(folder, tie_word_embeddings=True), {}, "but their values differ"),
        (lambda folder: change_config(folder, quantization_config={"bits": 4}), {}, "is quantized"),
        (lambda folder: (folder / "model.safetensors").unlink(), {}, "has no model.safetensors"),
        (lambda folder: (folder / "config.json").rename(folder / "adapter_config.json"), {}, "is an adapter"),
        (str, {"lora_rank": 2, "lora_targets": ["q_proj", "w_proj"]}, "names w_proj"),
        (str, {"lora_rank": 2, "lora_targets": ["lm_head"]}, "may not name the embedding or the output"),
    ],
)
def test_a_model_that_would_not_be_the_one_asked_for_is_refused(tmp_path, data, change, options, cause):
    change(folder := save_model(tmp_path / "model"))
    with pytest.raises(StokerError, match=cause), opened(folder, data, **options) as (recipe, _, known):
        recipe.model(known)


@pytest.mark.parametrize("option", [{"merge": True}, {"base_dtype": "bf16"}, {"lora_alpha": 4}])
def test_an_option_of_lora_is_refused_without_it(data, option):
    with pytest.raises(StokerError, match=rf"--job\.{next(iter(option))} needs --job\.lora_rank"):
        job("unread", data, **option)


def test_a_checkpoint_keeps_what_its_adapters_depend_on(tmp_path, data):
    with opened(folder := save_model(tmp_path / "model"), data, lora_rank=2) as (recipe, _, known):
        config = recipe.model(known).peft_config["default"]
    assert config.base_model_name_or_path == str(folder) and "q_proj" in set(config.target_modules)
    with pytest.raises(StokerError, match=r"lora_alpha is 9, but the checkpoint was made with 4"):
        job(str(folder), data, lora_rank=2, lora_alpha=9).model(known)


def test_a_run_of_an_earlier_release_keeps_its_one_parameter_group():
    assert (DEFAULTS | inherited({"steps": 4}, [], DEFAULTS, amends=False))["optim.weight_decay_on"] is None
