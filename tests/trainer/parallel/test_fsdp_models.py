"""How fsdp finds a model's blocks and gathers them under bf16, against plain PyTorch."""

import os

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests.harness import weights
from tests.jobs.editable import curve, pairs, train
from tests.trainer.parallel.plain_run import PlainRun
from tests.trainer.parallel.test_routes import sgd
from trainer import Hook, Loss
from trainer.parallel.fsdp.blocks import find_blocks

BF16 = ["--parallel", "fsdp", "--precision", "bf16"]


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)


def test_blocks_are_the_named_classes_and_the_items_of_lists_that_can_be_called():
    model, never_called = nn.Module(), nn.Module()
    model._no_split_modules = {"Layer"}
    never_called.inner = nn.ModuleList([nn.Linear(4, 4)])
    model.stack = nn.Sequential(Layer(), nn.Linear(4, 4))
    model.stages = nn.ModuleList([nn.Sequential(Layer(), Layer()), nn.Linear(4, 4), never_called, nn.Tanh()])
    names = {module: name for name, module in model.named_modules()}
    expected = ["stack.0", "stages.0.0", "stages.0.1", "stages.1", "stages.2.inner.0"]
    assert [names[block] for block in find_blocks(model)] == expected


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.batch_norm = nn.LayerNorm(4), nn.BatchNorm1d(4)
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.gain = nn.Parameter(torch.full([4], 1.001))

    def forward(self, x, choice):
        self.seen = self.experts[0].weight.dtype, self.norm.weight.dtype, x.dtype
        return x + self.experts[choice](self.batch_norm(self.norm(x))) * self.gain


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(2, 4)
        self.blocks = nn.ModuleList(Normalised() for _ in range(3))
        self.blocks[1].requires_grad_(False)

    def forward(self, x):
        choice, skips = int(x[0, 0] > 0), x[0, 1] > 0.5
        x = x + self.embedding((x[:, 0] > 0).long())
        for block in self.blocks[: 2 if skips else 3]:
            x = block(x, choice)
        return x


def mixed(lr):
    def loss(model, batch):
        total = (model(batch[0]) - batch[1]).square().sum()
        linear, norm, inputs = (dtype.itemsize for dtype in model.blocks[0].seen)
        return Loss(total, 8, {"linear": (linear, 1), "norm": (norm, 1), "inputs": (inputs, 1)})

    def step(run):
        run.model.blocks[1].requires_grad_(run.step > 0)
        run.update(run.optimizer, loss, run.batches())

    return {"model": Mixed, "train": pairs, "step": step, "optimizer": sgd}


@pytest.mark.parametrize(("words", "linear_bytes"), [([], 2), (["--fsdp.mixed_precision", False], 4)])
def test_bf16_gives_the_weights_of_plain_autocast(tmp_path, words, linear_bytes):
    train(mixed, tmp_path, *BF16, *words, "--steps", 4, "--batch.per_step", 5, ranks=2)
    sizes = [curve(tmp_path, f"train/{name}")[-1] for name in ("linear", "norm", "inputs")]
    assert sizes == [linear_bytes, 4, 4]
    expected = dict(PlainRun(mixed(0), 5, bf16=True).train(4).model.named_parameters())
    trained = {name: one for name, one in weights(tmp_path).items() if name in expected}
    torch.testing.assert_close(trained, expected, rtol=0, atol=1e-5)  # bf16 sums would be off by 1e-3


def lora(lr):
    def model():
        import peft
        import transformers

        config = transformers.LlamaConfig(
            vocab_size=17,
            hidden_size=8,
            intermediate_size=8,
            num_hidden_layers=2,
            num_attention_heads=2,
            tie_word_embeddings=True,
            initializer_range=0.5,
        )
        base = transformers.LlamaForCausalLM(config).bfloat16()
        base.gradient_checkpointing_enable({"use_reentrant": os.environ.get("REENTRANT") == "1"})
        return peft.get_peft_model(base, peft.LoraConfig(r=3, target_modules="all-linear"))

    def loss(model, batch):
        mean = model(batch[0], labels=batch[0], use_cache=False).loss
        gathered = sum(type(one) is nn.Parameter for one in model.parameters())
        return Loss(mean * 8, 8, {"gathered": (gathered, 1)})

    def sample(run):
        if os.environ.get("RANK", "0") == "0":
            return {"sum": run.model.generate(torch.tensor([[3, 4]]), max_new_tokens=4).sum()}

    tokens = lambda: TensorDataset(torch.randint(17, (48, 6), generator=torch.Generator().manual_seed(0)))  # noqa: E731
    return {
        "model": model,
        "train": tokens,
        "loss": loss,
        "optimizer": sgd,
        "hooks": {"sample": Hook(sample)},
    }


def test_lora_on_a_transformers_model_matches_plain_pytorch(tmp_path):
    pytest.importorskip("peft")
    train(lora, tmp_path, *BF16, "--steps", 3, "--batch.per_step", 3, ranks=2)
    plain = PlainRun(lora(0), 3, bf16=True).train(3)
    torch.testing.assert_close(weights(tmp_path), dict(plain.model.state_dict()), rtol=0, atol=1e-5)
    assert curve(tmp_path, "sample/sum") == [plain.call(lora(0)["hooks"]["sample"].function)["sum"]]
    assert curve(tmp_path, "train/gathered") == [2]  # the embedding and the last norm, but no layer
