"""Runs blocks of the manual, with the names that they take for granted."""

import json
import os

import instep
import torch
from torch import nn


class Loss(nn.Sequential):
    def forward(self, batch):
        return super().forward(batch).square().mean()


def runs_each_page(rank):
    for page in json.loads(os.environ["TEST_BLOCKS"]):
        model, dataset = Loss(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(12, 4)
        names = {
            "instep": instep,
            "torch": torch,
            "model": model,
            "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
            "dataset": dataset,
            "held_out": dataset,
            "loader": dataset.split(3)[rank:],
            "batch": dataset,
            "upload": lambda: None,
        }
        assert page
        for block in page:
            exec(block, names)
