"""Each block of docs/recipes.md gives the same losses with its line as without it, and compiles what it says."""

import os
import subprocess
import sys

import accelerate
import lightning
import peft
import pytest
import recipes
import torch
import torchmetrics
import transformers
from recipes import blocks_under, check_same_and_compiled, run
from torch import nn

import anfold
from anfold._core.support.settings import settings

SIZES = dict(vocab_size=11, hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)


def classifier():
    return transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES))


def texts():
    return [{"input_ids": torch.randint(1, 11, (length,)), "labels": length % 2} for length in [3, 4, 5, 2] * 2]


def collate(examples):
    ids = nn.utils.rnn.pad_sequence([each["input_ids"] for each in examples], batch_first=True)
    labels = torch.tensor([each["labels"] for each in examples])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def loader():
    return torch.utils.data.DataLoader(texts(), 2, collate_fn=collate)


def check_one_program(jitted):
    if not settings.disable_jit:
        report = anfold.explain(jitted)
        assert report.kernels and not report.reads, [str(read) for read in report.reads]


def test_trainer(tmp_path):
    def job():
        options = dict(per_device_train_batch_size=2, num_train_epochs=1, learning_rate=0.01, logging_steps=1)
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **options)
        (source,) = blocks_under("Hugging Face's Trainer")
        names = dict(model=classifier(), arguments=arguments, collate=collate, dataset=texts())
        trainer = run(source, transformers=transformers, **names)["trainer"]
        check_one_program(trainer.training_step)
        return [[entry["loss"], entry["grad_norm"]] for entry in trainer.state.log_history[:-1]]

    check_same_and_compiled(job)


def test_accelerate():
    def job():
        model, (source,) = classifier(), blocks_under("accelerate")
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scope = run(source, accelerate=accelerate, model=model, optimizer=optimizer, loader=loader())
        check_one_program(scope["step"])
        return scope["losses"]

    check_same_and_compiled(job)


def test_peft():
    def job():
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, eos_token_id=None))
        (source,) = blocks_under("peft")
        scope = run(source, peft=peft, model=model, batches=torch.randint(11, (3, 2, 4)), prompt=torch.tensor([[3, 4]]))
        check_one_program(scope["step"])
        assert settings.disable_jit or anfold.explain(scope["model"]).kernels
        return scope["losses"], scope["tokens"]

    check_same_and_compiled(job)


class Classifying(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.mean, self.losses = classifier(), torchmetrics.MeanMetric(nan_strategy="disable"), []

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.mean(loss.detach())
        self.log_dict({"loss": loss, "mean": self.mean})
        self.losses.append(loss.detach())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("whole_step", [True, False])
def test_lightning(tmp_path, whole_step):
    def job():
        quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False, default_root_dir=tmp_path)
        plugins = [lightning.fabric.plugins.environments.LightningEnvironment()]  # or it would start MPI to look for it
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, gradient_clip_val=1.0, plugins=plugins, **quiet)
        source = blocks_under("Lightning")[not whole_step]
        module = run(source, trainer=trainer, module=Classifying(), loader=loader())["module"]
        check_one_program(module.optimizer_step if whole_step else module)
        return module.losses

    check_same_and_compiled(job)


def test_torchrun():
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *meeting, recipes.__file__]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "ANFOLD_NUM_THREADS": "1"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]


def test_saving_and_exporting(tmp_path, monkeypatch):
    def train(model):
        model(torch.randn(2, 3)).square().sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    def job():
        model, example = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(2, 3)
        scope = run(*blocks_under("Saving and exporting"), model=model, train=train, example=example)
        assert b"anfold" not in (tmp_path / "module.pt").read_bytes()
        saved = torch.load("module.pt", weights_only=False)
        return torch.load("weights.pt"), saved(example), scope["exported"].module()(example)

    monkeypatch.chdir(tmp_path)
    check_same_and_compiled(job)
