"""What the harness's fork server does once, so that thousands of ranks and loader hosts need not."""

import gc
import importlib

from trainer.config.resolve import shared_parser

for name in (
    "pytest",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "trainer.recovery.parent",
    "trainer.startup.train",
    "trainer.commands.evaluate",
    "trainer.commands.fit",
    "trainer.debugger.command",
    "loader_workers.__main__",
):
    importlib.import_module(name)
shared_parser().parse({})
gc.freeze()  # or each fork's collector would visit, and so copy, all of torch's objects
