"""Lightning and the transformers Trainer with instep's callbacks. FAULTS is as in resuming.py."""

import os
import sys

import gloo_exit
import instep.callbacks
import torch
from resuming import ATTEMPT, digest, may_fail, now
from torch import nn


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return {"inputs": torch.sin(torch.arange(8.0) * index), "labels": index % 3}


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 24), nn.BatchNorm1d(24), nn.Dropout(0.2), nn.Linear(24, 3))


def loss_of(net, step, inputs, labels):
    now["step"] = step
    may_fail("forward")
    print(f"STEP {ATTEMPT} {step}\n", end="", flush=True)
    return nn.functional.cross_entropy(net(inputs), labels)


def with_lightning():
    import pytorch_lightning as lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = build()

        def training_step(self, batch, index):
            return loss_of(self.net, self.global_step, **batch)

        def validation_step(self, batch, index):
            may_fail("between")
            self.log("drawn", torch.rand(()), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callbacks = [instep.callbacks.LightningResume()]
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, callbacks=callbacks, **quiet
    )
    model, loaders = (
        Model(),
        [torch.utils.data.DataLoader(Samples(), 4, shuffle=each) for each in (True, False)],
    )
    trainer.fit(model, *loaders, ckpt_path=os.environ.get("CHECKPOINT"))
    return model


def with_transformers():
    import transformers

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = build()

        def forward(self, inputs, labels):
            return {"loss": loss_of(self.net, trainer.state.global_step, inputs, labels)}

    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=4,
        num_train_epochs=3,
        learning_rate=0.01,
        **quiet,
    )
    trainer = transformers.Trainer(Model(), arguments, train_dataset=Samples())
    trainer.add_callback(instep.callbacks.TrainerResume(trainer))
    trainer.train(os.environ.get("CHECKPOINT"))
    return trainer.model


gloo_exit.wait_at_exit()
trained = globals()[f"with_{sys.argv[1]}"]()
print(f"FINAL {os.environ['RANK']} {digest(*trained.state_dict().values())}\n", end="", flush=True)
