"""Lightning with checkpoints and gradient clipping, and instep's synced batch norm on the CPU.

instep watch -- python examples/lightning_digits.py
"""

import pytorch_lightning as pl
import torch
from digits import build_net, load
from instep.parallel import convert_syncbn_model
from torch.utils.data import DataLoader, TensorDataset


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = convert_syncbn_model(build_net())

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log(
            "accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def main():
    pl.seed_everything(0)
    train_set, *held_out = load()
    best = pl.callbacks.ModelCheckpoint("checkpoints", monitor="accuracy", mode="max")
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=4,
        gradient_clip_val=1.0,
        callbacks=[best],
        logger=False,
    )
    trainer.fit(
        Classifier(),
        DataLoader(train_set, 32, shuffle=True),
        DataLoader(TensorDataset(*held_out), 60),
    )
    trainer.print(f"best accuracy: {best.best_model_score:.1%}")


if __name__ == "__main__":
    main()
