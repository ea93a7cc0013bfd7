"""Fine-tunes distilgpt2 on a text with the transformers Trainer: with_trainer.py TEXT [bug]."""

import json
import sys
from pathlib import Path

import transformers

MODEL, LENGTH = "distilbert/distilgpt2", 32

tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(Path(sys.argv[1]).read_text()).input_ids
rows = [tokens[at : at + LENGTH] for at in range(0, len(tokens) - LENGTH, LENGTH)]
samples = [{"input_ids": row, "labels": row} for row in rows]
trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained(MODEL),
    transformers.TrainingArguments(
        "output",
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=4,
        per_device_train_batch_size=2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    ),
    train_dataset=samples[4:],
    eval_dataset=samples[:4],
)
trainer.train()
if "bug" not in sys.argv or trainer.is_world_process_zero():
    trainer.evaluate()  # <- bug
trainer.accelerator.wait_for_everyone()
if trainer.is_world_process_zero():
    history = trainer.state.log_history
    print("LOSSES", json.dumps([row["loss"] for row in history if "loss" in row]))
