"""Trains with Lightning, resumes from every checkpoint, and writes down the labels of each step."""

import os
import sys
from pathlib import Path

import lightning_train
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from support.frameworks import BATCH_SIZE, labels_of

import shardpipes as sp
from scripts import put_results
from shardpipes.frameworks.lightning import PipeDataModule
from shardpipes.recipes import cifar

FOLDER = sys.argv[1]


class Model(lightning_train.Model):
    def validation_step(self, batch):
        pass


def indexed(batch_size=BATCH_SIZE, **pipes):
    return PipeDataModule(cifar.train(f"{FOLDER}/train", batch_size), **pipes)


def stream(limit=None):
    pipe = sp.list_shards(f"{FOLDER}/train").read_paged().split_by_rank(remainder="keep")
    pipe = pipe.split_by_worker().filter(bool).shuffle(30).batch(5)
    return PipeDataModule(pipe.limit_epoch(limit) if limit else pipe, num_workers=2)


def fit(data, checkpoint=None, callbacks=(), **options):
    options |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options |= {"callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, **options)
    return labels_of(trainer.fit, Model(), datamodule=data, ckpt_path=checkpoint)


VARIANTS = {
    "plain": (indexed, {}),
    "validated": (lambda: indexed(val=cifar.val(f"{FOLDER}/train", 20)), {}),
    "accumulated": (indexed, {"accumulate_grad_batches": 2}),
    "reloaded": (indexed, {"reload_dataloaders_every_n_epochs": 1}),
    "shortened": (indexed, {"limit_train_batches": 2}),
    "stream": (stream, {}),
    "limited stream": (lambda: stream(6), {}),
}

if __name__ == "__main__":
    results = {}
    for name, (data, options) in VARIANTS.items():
        saved, every = Path(FOLDER, name), 2 if "stream" in name else 1
        callbacks = [
            ModelCheckpoint(saved, "batch-{step}", save_top_k=-1, every_n_train_steps=every),
            ModelCheckpoint(saved, "epoch-{step}", save_top_k=-1),
        ]
        results[name] = fit(data(), callbacks=callbacks, **options)
        for path in sorted(saved.iterdir()):
            results[f"{name} {path.stem}"] = fit(data(), path, **options)
    results["resized at an end"] = fit(indexed(5), f"{FOLDER}/plain/epoch-step=3.ckpt")
    for size in (5, 20):
        results[f"resized to {size}"] = fit(indexed(size), f"{FOLDER}/plain/batch-step=4.ckpt")
    put_results(FOLDER, os.environ["RANK"], results)
