"""Whole runs. The pretrained model's folder is deleted before anything is resumed, exported or predicted."""

import json
import math
import re

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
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


def is_adapter(name):
    return ".lora_" in name or ".trainable_tokens_delta." in name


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
    assert all(map(is_adapter, weights(root / "noisy")))
    assert {one.dtype for one in weights(root / "noisy").values()} == {torch.float32}
    (frozen,) = (root / "noisy/checkpoints/frozen").iterdir()
    assert {one.dtype for one in load_file(frozen).values()} == {torch.bfloat16}


def test_the_adapter_loads_with_peft_alone_and_equals_the_merged_model(root, batch):
    before = load(root / "base")(**batch)
    adapted = PeftModel.from_pretrained(load(root / "base"), root / "adapter")
    assert adapted.peft_config["default"].base_model_name_or_path == str(root / "model")
    trained = {name: one for name, one in adapted.state_dict().items() if name in weights(root / "sharded")}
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
    trainable = sum(one.numel() for name, one in weights(root / "noisy").items() if "lm_head" not in name)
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


def test_norms_are_in_a_group_without_weight_decay(root):
    assert "weight_decay_on: matrices" in (root / "full/config.yaml").read_text()


def test_all_bad_rows_are_named_before_the_first_step(outputs):
    assert "3 of the 300 examples of train are bad" in outputs["refused"]
    assert re.findall(r"flawed\.jsonl, line (\d+): ", outputs["refused"]) == ["3", "140", "281"]
    assert "--loaders.skip_examples 3" in outputs["refused"] and "parameters:" not in outputs["refused"]


def test_bad_rows_of_each_kind_can_be_skipped(outputs):
    assert "examples: 297 chats" in outputs["skipped"]
    assert sorted(re.findall(r"skipped example (\d+) of", outputs["skipped"]), key=int) == ["2", "139", "280"]


def test_a_run_takes_another_file_and_other_batches_by_amendment(root, outputs):
    sizes = re.search(r"data: train (\d+) examples, valid (\d+)", outputs["amended"]).groups()
    assert sum(map(int, sizes)) == 49 and 3 < int(sizes[1]) < 20
    assert "resuming at step 3 " in outputs["amended"]
    assert f"examples: {sizes[0]} chats" in outputs["amended"]
    assert "valid/loss" in reports(root / "amended")[-1]


def test_a_mixture_reports_transformers_loss_and_the_perplexity_without_its_balancing(root, batch):
    expected = AutoModelForCausalLM.from_pretrained(root / "mixture", dtype=torch.float32)(**batch)
    report, balancing = reports(root / "mixed")[0], 0.1 * expected.aux_loss.item()
    assert report["train/loss"] == pytest.approx(expected.loss.item(), rel=1e-5)
    assert report["train/balancing"] == pytest.approx(balancing, rel=1e-5)
    assert report["train/perplexity"] == pytest.approx(math.exp(expected.loss.item() - balancing), rel=1e-4)


def test_an_export_has_the_base_models_dtype_unless_another_is_asked_for(root):
    narrow, wide = (load_file(root / name / "model.safetensors") for name in ("bf16", "fp32"))
    assert (load(root / "bf16").dtype, load(root / "fp32").dtype) == (torch.bfloat16, torch.float32)
    assert same_weights(narrow, {name: one.bfloat16() for name, one in wide.items()})


def test_an_added_token_is_trained_and_loads_with_peft_alone(root, outputs):
    base, merged = load(root / "untied"), load(root / "grown-model")
    tokenizer = AutoTokenizer.from_pretrained(root / "grown-adapter")
    assert tokenizer.encode("<new>") == [base.config.vocab_size] == [merged.config.vocab_size - 1]
    assert "the embeddings of 3 special tokens are trained" in outputs["grown"]
    for name in "lm_head.weight", "model.embed_tokens.weight":
        before, after = base.get_parameter(name), merged.get_parameter(name)
        assert 0 < (after[-1] - before.mean(0)).abs().max() < 1.01 * RATE  # one step of Adam from the mean
        assert set((after[:-1] != before).any(1).nonzero().flatten().tolist()) == {1, 2}  # <start> and <end>
    ids = tokenizer("<start>eins<new>one<end>", return_tensors="pt")["input_ids"]
    adapted = AutoPeftModelForCausalLM.from_pretrained(root / "grown-adapter")
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=0)


def test_the_dpo_example_starts_indifferent_and_learns_the_preference(root):
    first, *_, last = reports(root / "dpo")
    assert first["train/loss"] == pytest.approx(math.log(2))
    assert last["train/loss"] < 0.5 and last["train/accuracy"] == 1
