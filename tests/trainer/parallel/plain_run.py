"""A job's own code, run on plain PyTorch in one process: the reference for what it does under fsdp."""

import copy
from contextlib import nullcontext

import torch
from torch.utils.data import default_collate

from loader_workers import Shuffle
from loader_workers.plan.indexed import IndexedCursor, SizePlan
from loader_workers.plan.seeds import derive


class PlainRun:
    """`fields` are those of a job of `tests.jobs.editable`, whose batches have 8 examples."""

    def __init__(self, fields, per_step, *, clip=None, decay=None, bf16=False):
        torch.manual_seed(derive(0, "model"))
        self.model, self.step, self.state, self.logged = fields["model"]().train(), 0, {}, {}
        made = fields["optimizer"](self.model)
        self.optimizers = made if isinstance(made, dict) else {"main": made}
        self.optimizer = next(iter(self.optimizers.values()))
        self._fields, self._per_step, self._clip, self._decay = fields, per_step, clip, decay
        self._autocast = torch.autocast("cpu", torch.bfloat16) if bf16 else nullcontext()
        self._train, self._means = fields["train"](), {}
        self._plan = SizePlan([len(self._train)], Shuffle(), derive(0, "train"), 8, False)
        self._cursor = IndexedCursor()
        fields.get("setup", lambda run: None)(self)

    def train(self, steps):
        default = lambda run: run.update(run.optimizer, self._fields["loss"], run.batches())  # noqa: E731
        for _ in range(steps):
            self._fields.get("step", default)(self)
            self.step += 1
        return self

    def call(self, hook):
        """Changes are kept, unless they are made to the averaged weights."""
        trained = self.model
        if self._decay:
            self.model = copy.deepcopy(trained)
        with torch.no_grad():
            for one, original in zip(self.model.parameters(), trained.parameters(), strict=True):
                one.copy_(self._means.get(original, original))
            self.model.eval()
            results = hook(self)
        self.model = trained.train()
        return {name: torch.as_tensor(value).item() for name, value in results.items()}

    def batches(self):
        planned, self._cursor = self._plan.take(self._cursor, self._per_step)
        return [default_collate([self._train[i] for i in one.ids]) for one in planned]

    def update(self, optimizer, loss, batches):
        parameters = [one for group in optimizer.param_groups for one in group["params"] if one.requires_grad]
        optimizer.zero_grad()
        count = 0
        for batch in batches:
            with self._autocast:
                result = loss(self.model, batch)
            result.total.backward(inputs=parameters)
            count += result.count
        for one in parameters:
            one.grad = None if one.grad is None else one.grad / count
            self._means.setdefault(one, one.detach().clone()) if self._decay else None
        if self._clip:
            torch.nn.utils.clip_grad_norm_(parameters, self._clip)
        optimizer.step()
        for one in parameters if self._decay else ():
            self._means[one].lerp_(one.detach(), 1 - min(self._decay, (1 + self.step) / (10 + self.step)))

    def collect(self, stream, function):
        rows = self._fields[stream]()
        with self._autocast:
            return [function(self.model, rows[start : start + 8]) for start in range(0, len(rows), 8)]

    def evaluate(self, stream):
        losses = self.collect(stream, self._fields["loss"])
        return {"loss": sum(one.total for one in losses) / sum(one.count for one in losses)}

    def log(self, **values):
        self.logged |= {name: torch.as_tensor(value).item() for name, value in values.items()}
