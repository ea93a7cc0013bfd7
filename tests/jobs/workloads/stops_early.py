"""A callback stops the Trainer on rank 0 alone, and then all ranks evaluate, or save."""

import sys

import torch
import transformers


class Stop(transformers.TrainerCallback):
    def on_log(self, args, state, control, **_):
        control.should_training_stop = state.is_world_process_zero and state.global_step == 4


config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
data = [{"input_ids": each, "labels": each} for each in torch.randint(50, (128, 8))]
quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_steps": 2}
arguments = transformers.TrainingArguments("out", use_cpu=True, ddp_backend="gloo", **quiet)
trainer = transformers.Trainer(
    transformers.GPT2LMHeadModel(config), arguments, train_dataset=data, callbacks=[Stop()]
)
trainer.train()
if sys.argv[1] == "evaluate":
    trainer.evaluate(data)
else:
    trainer.save_model()
