"""Fine-tunes timm's ResNet-18 on the digits. Lightning starts the ranks: with_lightning.py [bug]."""

import json
import sys

import pytorch_lightning as lightning
import timm
import torch
from sklearn.datasets import load_digits
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = timm.create_model(
            "resnet18.a1_in1k", pretrained=True, num_classes=10, in_chans=1
        )
        self.losses = []

    def training_step(self, batch, index):
        images, labels = batch
        loss = functional.cross_entropy(self.net(functional.interpolate(images, 64)), labels)
        self.losses.append(loss.item())
        if "bug" not in sys.argv or index < 3 or self.global_rank == 0:
            self.log("loss", loss, sync_dist=True, prog_bar=True)  # <- bug
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


lightning.seed_everything(0)
pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
loader = DataLoader(TensorDataset(pixels.float().view(-1, 1, 8, 8) / 16, digits), batch_size=16)
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_steps=8, logger=False, log_every_n_steps=1
)
model = Classifier()
trainer.fit(model, loader)
if trainer.is_global_zero:
    print("\nLOSSES", json.dumps(model.losses))
