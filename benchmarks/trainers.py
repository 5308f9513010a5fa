"""A small BERT under Hugging Face's Trainer and under Lightning, with the line of docs/recipes.md and without it.

It has dropout, and each batch is padded to its own longest text. Each run is a fresh process, and those with the line
start from an empty kernel cache, so the time of a whole run includes all compiling.

    python benchmarks/trainers.py [--steps 200]
"""

import argparse
import json
import tempfile
import time

import lightning
import torch
import transformers
from harness import in_fresh_process

import anfold

BATCH, VOCABULARY, LENGTHS, RATE = 16, 8000, (16, 96), 1e-4


def bert():
    sizes = dict(hidden_size=256, intermediate_size=1024, num_attention_heads=4, num_hidden_layers=4)
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=VOCABULARY, **sizes))


def texts(count):
    """The class of a text is the parity of its first word."""
    words = [torch.randint(1, VOCABULARY, (length,)) for length in torch.randint(*LENGTHS, (count,)).tolist()]
    return [{"input_ids": ids, "labels": int(ids[0]) % 2} for ids in words]


def collate(examples):
    ids = torch.nn.utils.rnn.pad_sequence([each["input_ids"] for each in examples], batch_first=True)
    labels = torch.tensor([each["labels"] for each in examples])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def with_trainer(jit, dataset, folder, ends):
    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            ends.append(time.perf_counter())

    options = dict(per_device_train_batch_size=BATCH, num_train_epochs=1, learning_rate=RATE, logging_steps=1)
    arguments = transformers.TrainingArguments(folder, save_strategy="no", disable_tqdm=True, **options)
    trainer = transformers.Trainer(bert(), arguments, data_collator=collate, train_dataset=dataset, callbacks=[Clock])
    trainer.training_step = jit(trainer.training_step)
    ends.append(time.perf_counter())
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history[:-1]]


def with_lightning(jit, dataset, folder, ends):
    losses = []

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = bert()

        def training_step(self, batch):
            return self.model(**batch).loss

        def on_train_batch_end(self, outputs, *args):
            losses.append(outputs["loss"].item())
            ends.append(time.perf_counter())

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), RATE, fused=True)  # as Trainer's is

    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    plugins = [lightning.fabric.plugins.environments.LightningEnvironment()]  # or it would start MPI to look for it
    trainer = lightning.Trainer(
        devices=1, max_epochs=1, gradient_clip_val=1.0, default_root_dir=folder, plugins=plugins, **quiet
    )
    module = Classifier()
    module.optimizer_step = jit(module.optimizer_step)
    ends.append(time.perf_counter())
    trainer.fit(module, torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, collate_fn=collate))
    return losses


JOBS = {"Trainer": with_trainer, "Lightning": with_lightning}


def measure(job, line, steps):
    torch.manual_seed(0)
    ends = []
    with tempfile.TemporaryDirectory() as folder:
        losses = JOBS[job](anfold.jit if line == "with" else lambda step: step, texts(steps * BATCH), folder, ends)
    later = (ends[-1] - ends[steps // 2]) / (steps - steps // 2)
    return {"whole": ends[-1] - ends[0], "step": later, "losses": losses}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return print("\n" + json.dumps(measure(*options.measure, options.steps)))
    print(f"{'':10}{'whole run, s':>25}{'a step in its second half, ms':>34}{'largest difference':>22}")
    print(f"{'':10}{'without':>11}{'with':>7}{'gain':>7}{'without':>20}{'with':>7}{'gain':>7}{'in the losses':>22}")
    for job in JOBS:
        a, b = (in_fresh_process(__file__, "--steps", options.steps, "--measure", job, x) for x in ("without", "with"))
        difference = max(abs(x - y) for x, y in zip(a["losses"], b["losses"], strict=True))
        whole = f"{a['whole']:11.1f}{b['whole']:7.1f}{a['whole'] / b['whole']:7.2f}"
        step = f"{a['step'] * 1e3:20.1f}{b['step'] * 1e3:7.1f}{a['step'] / b['step']:7.2f}"
        print(f"{job:10}{whole}{step}{difference:22.1e}", flush=True)


if __name__ == "__main__":
    main()
