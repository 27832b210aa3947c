"""A job's own setup, step, validate and hooks under fsdp, against the same code on plain PyTorch."""

import copy
import os
import weakref

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

from tests.harness import reports, same_weights, weights
from tests.jobs.editable import curve, pairs, refusal, squares, train
from tests.trainer.parallel.plain_run import PlainRun
from tests.trainer.parallel.test_routes import sgd
from trainer import Hook, Loss

FSDP = ["--parallel", "fsdp"]


def is_rank_0():
    return os.environ.get("RANK", "0") == "0"


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 5)
        self.blocks = nn.ModuleList([nn.Linear(5, 5), nn.Linear(5, 4)])

    def forward(self, x):
        return self.blocks[1](self.blocks[0](self.first(x).tanh()).tanh())


class Players(nn.Module):
    """It has no `forward`."""

    def __init__(self):
        super().__init__()
        self.student, self.critic, self.teacher = Tower(), Tower(), Tower().requires_grad_(False)
        self.heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.temperature = nn.Parameter(torch.ones(1))

    def answer(self, x):
        return self.heads[int(x[0, 0] > 0)](self.student(x)) * self.temperature


def student_loss(model, batch):
    answer = model.answer(batch[0])
    errors = (answer - batch[1]).square().sum() + (answer - model.teacher(batch[0])).square().sum() / 4
    return Loss(errors - model.critic(answer).sum() + model.student.first.weight.square().sum(), len(answer))


def critic_loss(model, batch):
    """With a gradient penalty."""
    fake = batch.detach().requires_grad_()
    score = model.critic(fake).sum()
    (slope,) = torch.autograd.grad(score, fake, create_graph=True)
    return Loss(score + slope.square().sum(), len(fake))


def setup(run):
    if run.step == 0:
        run.model.teacher.load_state_dict(run.model.student.state_dict())
        run.model.student.first.bias.data[4] = 0.5
    run.state["drift"] = torch.zeros(5, 4)


def step(run):
    model, batches = run.model, run.batches()
    run.update(run.optimizers["student"], student_loss, batches)
    # Some ranks are left with no micro-batch, and the others run the model outside an update.
    fakes = [model.answer(x) for x, _ in batches if x[0, 1] > -0.5]
    if is_rank_0():
        run.log(bias=model.critic.first.bias.sum())
    run.update(run.optimizers["critic"], critic_loss, fakes)
    with torch.no_grad():
        torch._foreach_lerp_(list(model.teacher.parameters()), list(model.student.parameters()), 0.25)
        for one in model.critic.parameters():
            one.data.clamp_(-0.4, 0.4)
        model.student.first.weight[3].mul_(0.5)
        model.temperature += torch.rand(1, generator=torch.Generator().manual_seed(run.step)) / 10
        run.state["drift"] += model.student.first.weight - model.teacher.first.weight
    momentum = run.optimizers["student"].state[model.student.first.weight]["momentum_buffer"]
    run.log(temperature=model.temperature, momentum=momentum.norm(), drift=run.state["drift"].norm())


def validate(run):
    answers = run.collect("valid", lambda model, batch: model.answer(batch[0]))
    return {**run.evaluate("valid"), "largest": torch.cat(answers).max(), "heat": run.model.temperature}


def players(lr):
    def optimizers(model):
        student = nn.ParameterList(
            [*model.student.parameters(), *model.heads.parameters(), model.temperature]
        )
        return {"student": sgd(student), "critic": sgd(model.critic)}

    fields = {"model": Players, "train": pairs, "valid": lambda: pairs(40), "optimizer": optimizers}
    return fields | {"loss": student_loss, "setup": setup, "step": step, "validate": validate}


def test_an_own_step_with_ema_and_replicas_matches_plain_pytorch_and_resumes_exactly(tmp_path):
    words = [*FSDP, "--fsdp.shard_over", 2, "--batch.per_step", 5, "--average.decay", 0.5, "--optim.clip", 1]
    words += ["--valid.every", 2, "--checkpoint.every", 2]
    train(players, tmp_path / "whole", *words, "--steps", 4, ranks=4)
    plain = PlainRun(players(0), 5, clip=1, decay=0.5).train(4)
    torch.testing.assert_close(weights(tmp_path / "whole"), dict(plain.model.state_dict()), rtol=0, atol=1e-6)
    expected = {f"valid/{name}": value for name, value in plain.call(validate).items()}
    expected |= {f"job/{name}": value for name, value in plain.logged.items()}
    assert {key: curve(tmp_path / "whole", key)[-1] for key in expected} == pytest.approx(expected, abs=1e-5)

    halfway = tmp_path / "whole/checkpoints/step-00000002"
    train(players, tmp_path / "resumed", "--resume", halfway, "--fsdp.gather_for_hooks", False, ranks=4)
    assert same_weights(tmp_path / "whole", tmp_path / "resumed")
    averages = (tmp_path / out / "checkpoints/latest/average.safetensors" for out in ("whole", "resumed"))
    assert same_weights(*map(load_file, averages))
    assert {key: curve(tmp_path / "resumed", key)[-1] for key in expected} == pytest.approx(
        expected, abs=1e-5
    )


def prune_and_unfreeze(run):
    """Rank 0 alone uses and changes the model, while the others wait in a collective of the job's own."""
    model = run.model
    if is_rank_0():
        weight = model.blocks[0].weight
        weight[weight.abs() < weight.abs().median()] = 0
        save_file(model.state_dict(), os.environ["SAVED"])
    size = model(torch.ones(4)).norm() if is_rank_0() else 0
    if dist.is_initialized():
        dist.barrier()
    if not model.blocks[1].weight.requires_grad:
        run.optimizer.add_param_group({"params": model.blocks[1].requires_grad_().parameters()})
    return {"size": size}


def pruned(lr):
    def model():
        tower = Tower()
        tower.blocks[1].requires_grad_(False)
        return tower

    optimizer = lambda model: sgd(nn.ModuleList([model.first, model.blocks[0]]))  # noqa: E731
    hooks = {"prune": Hook(prune_and_unfreeze, 2)}
    return {"model": model, "train": pairs, "loss": squares, "optimizer": optimizer, "hooks": hooks}


def test_a_hook_has_the_whole_model_and_its_changes_are_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("SAVED", str(saved := tmp_path / "saved.safetensors"))
    train(pruned, tmp_path / "run", *FSDP, "--steps", 4, ranks=2)
    assert same_weights(load_file(saved), tmp_path / "run")
    plain = PlainRun(pruned(0), 2)
    sizes = [plain.train(2).call(prune_and_unfreeze)["size"] for _ in range(2)]
    assert curve(tmp_path / "run", "prune/size") == pytest.approx(sizes, abs=1e-6)
    torch.testing.assert_close(weights(tmp_path / "run"), dict(plain.model.state_dict()), rtol=0, atol=1e-6)


class ActNorm(nn.Linear):
    """In `eval()` it sets its bias from the data, and counts the whole copies that are alive."""

    def forward(self, x):
        if not self.training:
            self.bias.data.copy_(-(x @ self.weight.T).mean(0))
            COPIES.append(weakref.ref(self.weight.view(-1)._base))
            self.alive = sum(one() is not None for one in COPIES)
        return super().forward(x)


COPIES = []


def initialised_from_data(lr):
    def model():
        tower = Tower()
        tower.blocks = nn.ModuleList([ActNorm(5, 5), ActNorm(5, 4)])
        return tower

    def setup(run):
        with torch.inference_mode():
            run.model.state_dict()["first.bias"].mul_(2)
            run.model.eval()(torch.arange(12.0).view(3, 4) / 12)
        run.model.train()

    def loss(model, batch):
        return Loss(squares(model, batch).total, 8, {"alive": (model.blocks[1].alive, 1)})

    return {"model": model, "train": pairs, "loss": loss, "optimizer": sgd, "setup": setup}


def test_a_forward_pass_without_gradients_frees_each_block_and_keeps_its_changes(tmp_path):
    train(initialised_from_data, tmp_path, *FSDP, "--steps", 2, ranks=2)
    assert curve(tmp_path, "train/alive") == [1]
    plain = PlainRun(initialised_from_data(0), 2).train(2)
    torch.testing.assert_close(weights(tmp_path), dict(plain.model.state_dict()), rtol=0, atol=1e-6)


class Naive(torch.optim.Optimizer):
    """It is written as if no tensor were sharded."""

    def step(self):
        for one in self.param_groups[0]["params"]:
            rate = (0.01 if getattr(one, "slow", False) else 0.1) / one.grad.norm().item()
            noise = torch.randn_like(one) + torch.empty_like(one).uniform_()
            self.state[one]["sum"] = self.state[one].get("sum", 0) + one.grad
            change = noise / 100 - rate * self.state[one]["sum"]
            if one.ndim > 1:
                one.data.add_(change)
            else:
                one.data = one.data + change


def naive(lr):
    kept = {}

    def model():
        tower = Tower()
        tower.blocks[0].weight.slow = True
        return tower

    def step(run):
        run.update(run.optimizer, squares, run.batches())
        best = copy.deepcopy(run.model.state_dict())
        run.model.load_state_dict({name: one / 2 for name, one in best.items()})
        kept["live"]["first.weight"].mul_(1.5)
        state = run.optimizer.state[run.model.first.bias]
        state["sum"] = torch.zeros_like(state["sum"])

    def setup(run):
        run.model.first.weight.norm()  # which gathers it
        kept["live"] = run.model.state_dict()

    optimizer = lambda model: Naive(model.parameters(), {})  # noqa: E731
    return {"model": model, "optimizer": optimizer, "setup": setup, "step": step}


def test_code_that_knows_nothing_of_ranks_gives_the_weights_of_one(tmp_path):
    for name, words, ranks in ("one", [], 1), ("ddp", [], 2), ("fsdp", FSDP, 2):
        train(naive, tmp_path / name, *words, "--steps", 3, "--batch.per_step", 2, ranks=ranks)
        torch.testing.assert_close(weights(tmp_path / name), weights(tmp_path / "one"), rtol=0, atol=1e-6)


def in_lanes(lr):
    def loss(model, lane):
        x, y = lane.take()
        lane.state["last"] = x = x + lane.state.get("last", 0) / 2
        return squares(model, (x, y))

    step = lambda run: run.update(run.optimizer, loss, run.lanes)  # noqa: E731
    return {"model": Tower, "optimizer": sgd, "lanes": True, "step": step}


def test_ranks_may_have_different_numbers_of_lanes(tmp_path):
    train(in_lanes, tmp_path / "one", "--steps", 3, "--batch.per_step", 3)
    train(in_lanes, tmp_path / "fsdp", "--steps", 3, "--batch.per_step", 3, *FSDP, ranks=2)
    torch.testing.assert_close(weights(tmp_path / "fsdp"), weights(tmp_path / "one"), rtol=0, atol=1e-6)
    assert reports(tmp_path / "fsdp")[-1]["train/loss"] == pytest.approx(
        reports(tmp_path / "one")[-1]["train/loss"]
    )


def computes_early(run):
    outputs = [run.model(x) for x, _ in run.batches()]
    run.update(run.optimizer, lambda model, output: Loss(output.sum(), 8), outputs)


def clamps_in_the_loss(run):
    def loss(model, batch):
        model.first.weight.detach().clamp_(0, 1)
        return squares(model, batch)

    run.update(run.optimizer, loss, run.batches())


def reads_a_block_in_the_loss(run):
    def loss(model, batch):
        return Loss(squares(model, batch).total * model.blocks[0].weight.sum().item(), 8)

    run.update(run.optimizer, loss, run.batches())


def keeps_a_row(run):
    row = run.model.first.weight.detach()[0]
    run.update(run.optimizer, squares, run.batches())
    row.zero_()


def masks_a_row(run):
    run.optimizer.register_step_pre_hook(lambda *_: run.model.first.weight.grad[0].zero_())
    run.update(run.optimizer, squares, run.batches())


def hooks_in_the_loss(run):
    def loss(model, batch):
        model.first.weight.register_hook(print)
        return squares(model, batch)

    run.update(run.optimizer, loss, run.batches())


MISTAKES = {
    "gradient hook on first.weight": hooks_in_the_loss,
    "kept a view of first.weight": keeps_a_row,
    "indexes a sharded tensor": masks_a_row,
    "kept first.bias from before it was sharded": lambda run: run.model.biases[0].sum(),
    "computed outside `run.update`": computes_early,
    "changed first.weight in place": clamps_in_the_loss,
    "outside their block's forward": reads_a_block_in_the_loss,
    "store its `.clone()`": lambda run: run.state.update(best=run.model.state_dict()),
    "remove or replace first.bias": lambda run: setattr(run.model, "first", nn.Linear(4, 5)),
    "gradient hook on first.bias": lambda run: run.model.first.bias.register_hook(print),
    "change the weights in the same way": lambda run: is_rank_0() and run.model.first.bias.data.zero_(),
}


def mistaken(lr):
    def model():
        tower = Tower()
        tower.biases = [tower.first.bias]
        return tower

    return {"model": model, "step": MISTAKES[os.environ["MISTAKE"]]}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_step_that_fsdp_would_get_wrong_is_refused(tmp_path, message):
    assert message in refusal(mistaken, tmp_path, *FSDP, "--steps", 2, ranks=2, env={"MISTAKE": message})


def test_replicas_must_divide_the_ranks(tmp_path):
    assert "must divide the number of ranks, 1, but is 2" in refusal(
        None, tmp_path, *FSDP, "--fsdp.shard_over", 2
    )
