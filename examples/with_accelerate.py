"""An Accelerate loop that resumes in the middle of an epoch. Run it with torchrun --nproc_per_node=2."""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

from loader_workers import DataLoader, use_in_accelerate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="runs/accelerate")
parser.add_argument("--resume", help="a checkpoint's folder, such as runs/accelerate/10")
args = parser.parse_args()

use_in_accelerate()  # or `prepare` would rebuild the loader as torch's own
accelerator = Accelerator(cpu=not torch.cuda.is_available())

set_seed(0)
inputs = torch.randn(512, 8)
dataset = torch.utils.data.TensorDataset(inputs, inputs @ torch.randn(8, 1))
loader = DataLoader(dataset, batch_size=32, shuffle=True, num_workers=2)

model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
accelerator.register_for_checkpointing(loader)  # in place of skip_first_batches

step = 0
if args.resume:
    accelerator.load_state(args.resume)
    step = int(args.resume.rstrip("/").rpartition("/")[2])

for epoch in range(step // len(loader), 3):
    loader.set_epoch(epoch)
    for x, y in loader:
        loss = torch.nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        step += 1
        if step % 10 == 0:
            accelerator.save_state(f"{args.out}/{step}")
    accelerator.print(f"step {step}: loss {loss:.6f}")

accelerator.end_training()
