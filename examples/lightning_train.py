"""Train on CIFAR with Lightning, alone or under torchrun.

    python examples/lightning_train.py DATA [CHECKPOINT]

DATA is what `shardpipes.recipes.cifar.prepare` wrote.
"""

import sys

import lightning
import torch
from torch import nn

from shardpipes.frameworks.lightning import PipeDataModule
from shardpipes.recipes import cifar


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 100))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch["image"] / 255), batch["label"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def main(folder, checkpoint=None, batch_size=128):
    data = PipeDataModule(cifar.train(f"{folder}/train", batch_size), num_workers=2)
    lightning.Trainer(max_epochs=3).fit(Model(), datamodule=data, ckpt_path=checkpoint)


if __name__ == "__main__":
    main(*sys.argv[1:])
