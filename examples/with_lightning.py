"""Lightning on two ranks. A second run goes on from the newest checkpoint, in the middle of its epoch."""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from loader_workers import DataLoader  # was: from torch.utils.data import DataLoader


class NoisyPoints(torch.utils.data.Dataset):
    def __init__(self):
        self.inputs = torch.randn(512, 8)
        self.targets = self.inputs @ torch.randn(8, 1)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + 0.01 * torch.randn(8), self.targets[index]


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 1)

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        loss = torch.nn.functional.mse_loss(self.linear(inputs), targets)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="runs/lightning")
    args = parser.parse_args()

    lightning.seed_everything(0)
    # The generator is part of the loader's state, so the epochs after the resumed one repeat too.
    generator = torch.Generator().manual_seed(0)
    loader = DataLoader(NoisyPoints(), batch_size=32, shuffle=True, num_workers=2, generator=generator)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        logger=False,
        callbacks=[ModelCheckpoint(args.out, every_n_train_steps=5, save_last=True)],
    )
    trainer.fit(Regression(), loader, ckpt_path="last")
    trainer.print(f"step {trainer.global_step}: loss {trainer.callback_metrics['loss']:.6f}")
