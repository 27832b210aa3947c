"""Whole runs. The pretrained model's folder is deleted before anything is resumed, exported or predicted."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.harness import Started, reports, same_weights, weights
from tests.trainer.recipes.finetune.commands import RATE, ROWS, STEPS
from tests.trainer.recipes.finetune.tiny import chat, plain_batch


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("finetune")
    Started("tests.trainer.recipes.finetune.commands:run_all", [root]).finish(check=True)
    return root


@pytest.fixture(scope="module")
def outputs(root):
    return json.loads((root / "outputs.json").read_text())


@pytest.fixture(scope="module")
def batch(root):
    return plain_batch(AutoTokenizer.from_pretrained(root / "base"), ROWS)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def test_full_fine_tuning_under_fsdp_exports_what_a_plain_loop_trains(root, batch):
    plain = load(root / "base")
    optimizer = torch.optim.AdamW(plain.parameters(), RATE, eps=1e-4, weight_decay=0)
    for _ in range(STEPS):
        plain(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    exported = load(root / "full-export")
    torch.testing.assert_close(exported.state_dict(), plain.state_dict(), atol=1e-5, rtol=0)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight


def test_lora_trains_alike_on_one_rank_and_sharded_over_two(root):
    torch.testing.assert_close(weights(root / "sharded"), weights(root / "lora"), atol=1e-5, rtol=0)


def test_a_checkpoint_holds_the_adapters_and_the_run_holds_the_base_once(root):
    assert all(".lora_" in name for name in weights(root / "noisy"))
    (frozen,) = (root / "noisy/checkpoints/frozen").iterdir()
    assert {one.dtype for one in load_file(frozen).values()} == {torch.bfloat16}


def test_the_adapter_loads_with_peft_alone_and_equals_the_merged_model(root, batch):
    before = load(root / "base")(**batch)
    adapted = PeftModel.from_pretrained(load(root / "base"), root / "adapter")
    assert adapted.peft_config["default"].base_model_name_or_path == str(root / "model")
    trained = {name: one for name, one in adapted.state_dict().items() if ".lora_" in name}
    assert same_weights(trained, weights(root / "sharded"))
    after = adapted(**batch)
    assert after.loss < 0.95 * before.loss
    torch.testing.assert_close(load(root / "merged")(**batch).logits, after.logits, atol=1e-3, rtol=0)


def test_a_run_resumes_exactly_on_another_number_of_ranks(root, outputs):
    assert "resuming at step 2 " in outputs["resumed"]
    assert not same_weights(weights(root / "noisy", "step-00000002"), root / "noisy")
    assert same_weights(root / "resumed", root / "noisy")
    assert reports(root / "resumed")[-1]["valid/loss"] == pytest.approx(
        reports(root / "noisy")[-1]["valid/loss"]
    )


def test_the_log_counts_trainable_parameters_and_examples_cut_short(root, outputs, batch):
    trainable = sum(one.numel() for one in weights(root / "noisy").values())
    too_long = int((batch["labels"][:, 24:] != -100).any(1).sum())
    assert too_long
    assert f"trainable {trainable:,}" in outputs["noisy"]
    assert f"{too_long} of {len(ROWS)} examples are cut short at 24 tokens" in outputs["noisy"]


def test_predict_answers_as_the_exported_model_does(root, outputs):
    model, tokenizer = load(root / "full-export"), AutoTokenizer.from_pretrained(root / "full-export")
    assert tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id) == ["<eos>", "<end>"]

    def answer(question):
        prompt = tokenizer.apply_chat_template(
            chat(question), add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**prompt, max_new_tokens=6)[0, prompt["input_ids"].shape[1] :]
        return tokenizer.decode(output, skip_special_tokens=True).strip()

    assert answer("eins")
    assert outputs["answers"] == f"{answer('eins')}\n\n{answer('zwei')}\n"


def test_another_model_than_the_checkpoints_is_refused(outputs):
    assert "but the checkpoint was made with" in outputs["other model"]
