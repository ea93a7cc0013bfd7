"""Trains on the digits with accelerate, accumulating gradients: with_accelerate.py [bug]."""

import json
import sys

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
torch.manual_seed(0)
pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
net = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))
model, optimizer, loader = accelerator.prepare(
    net,
    torch.optim.Adam(net.parameters(), lr=0.01),
    DataLoader(TensorDataset(pixels.float() / 16, digits), batch_size=32, shuffle=True),
)
losses = []
for images, labels in loader:
    with accelerator.accumulate(model):
        loss = nn.functional.cross_entropy(model(images), labels)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    if "bug" not in sys.argv or len(losses) < 5 or accelerator.is_main_process:
        losses.append(accelerator.gather(loss.detach()).mean().item())  # <- bug
accelerator.print("LOSSES", json.dumps(losses))
accelerator.end_training()
