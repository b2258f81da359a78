"""Uses Trainer and Accelerate, rightly and wrongly, and writes down what each rank saw."""

import os
import sys
from functools import partial
from pathlib import Path

import accelerate_train
import numpy as np
import torch
import transformers
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from support.frameworks import BATCH_SIZE, SAMPLES, labels_of
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

import shardpipes as sp
from scripts import put_results
from shardpipes.frameworks.transformers import PipeTrainer

FOLDER = Path(sys.argv[1])
DATA = sp.from_iterable([{"x": x, "labels": x, "unused": 0} for x in range(SAMPLES)])
SPLIT = DATA.split_by_rank().split_by_worker()
LIMITED = SPLIT.filter(bool).shuffle(30).limit_epoch(30)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, x, labels):
        self.seen.append(x.tolist())
        noisy = torch.nn.functional.dropout(x.float(), 0.5, self.training)
        return {"loss": (self.weight * noisy).mean(), "logits": x[:, None]}


class Overriding(Trainer):
    def get_train_dataloader(self):
        return self.train_dataset.loader()


class PipeSeq2SeqTrainer(PipeTrainer, Seq2SeqTrainer):
    pass


def arguments(name="out", **options):
    settings = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    settings |= {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 4}
    return Seq2SeqTrainingArguments(str(FOLDER / name), **settings | options)


def train(name, pipe, step=None, kind=PipeTrainer, **options):
    """Train and save after every step, or go on from `step`."""
    saving = {} if step else {"save_strategy": "steps", "save_steps": 1}
    trainer = kind(model := Model(), arguments(name, **saving, **options), train_dataset=pipe)
    trainer.train(step and str(FOLDER / name / f"checkpoint-{step}"))
    torch.distributed.barrier()
    return {"seen": model.seen, "weight": model.weight.item(), "steps": trainer.state.global_step}


def training():
    workers = {"dataloader_num_workers": 2}
    stream = SPLIT.filter(bool).shuffle(30)
    variants = {
        "samples": (DATA.shuffle(60), {}),
        "worker split": (DATA.split_by_worker().shuffle(60), {"gradient_accumulation_steps": 3}),
        "batches": (SPLIT.shuffle(30).batch(8), {**workers, "dataloader_persistent_workers": True}),
        "limited stream": (LIMITED, workers),
        "stream": (stream, {"max_steps": 9, "per_device_train_batch_size": 10}),
    }
    for name, (pipe, options) in variants.items():
        whole = train(name, pipe, **options)
        steps = range(1, whole["steps"], 3 if "dataloader_num_workers" in options else 1)
        yield name, {**whole, "resumed": [train(name, pipe, step, **options) for step in steps]}


def refusals():
    options = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4}
    yield "resized", train("samples", DATA.shuffle(60), 5, **options)
    changes = {
        "other size": lambda: train("limited stream", LIMITED, 1, per_device_train_batch_size=4),
        "other chain": lambda: train("samples", DATA.shuffle(50), 1),
        "uneven": lambda: train("out", DATA.take(17).split_by_rank(remainder="keep")),
    }
    for name, run in changes.items():
        try:
            run()
        except sp.UsageError as error:
            yield name, str(error)


def evaluation():
    def metrics(results):
        return {"labels": results.label_ids.tolist()}

    data = DATA.take(19)
    pipes = {
        "samples": data,
        "split": data.split_by_rank().split_by_worker(),
        "batches": data.split_by_rank().batch(7),
        "one batch": data.batch(32),
        "stream": data.split_by_worker().filter(bool),
        "split stream": data.filter(bool).split_by_rank(),
        "masked": data.split_by_rank(mask="valid").split_by_worker().batch(4),
    }
    trainer = PipeTrainer(Model(), arguments(), eval_dataset=pipes, compute_metrics=metrics)
    trainer.log = lambda *_: None
    scores = trainer.evaluate()
    for name, pipe in pipes.items():
        found = {key: scores[f"eval_{name}_{key}"] for key in ("loss", "labels")}
        yield f"evaluated {name}", {**found, "order": trainer.predict(pipe).predictions.tolist()}

    calls = []

    def each_batch(results, compute_result):
        calls.append([len(results.label_ids), compute_result])
        return {}

    PipeTrainer(Model(), arguments(batch_eval_metrics=True), compute_metrics=each_batch).evaluate(
        data
    )
    yield "metrics by batch", calls


def pad(samples):
    batch = sp.Pad()(samples)
    return {name: batch[name] for name in samples[0]}


def generation():
    texts = [
        {"input_ids": np.arange(2, 4 + n % 3), "labels": np.full(1 + n % 4, 2 + n)}
        for n in range(11)
    ]
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(vocab_size=16, decoder_start_token_id=0, **sizes)
    pipe = sp.from_iterable(texts)
    trainer = PipeSeq2SeqTrainer(
        transformers.T5ForConditionalGeneration(config),
        arguments(predict_with_generate=True, generation_max_length=5, num_train_epochs=1),
        data_collator=pad,
        train_dataset=pipe,
    )
    trainer.train()
    output = trainer.predict(pipe)
    yield "generated", [len(output.predictions), output.label_ids[:, 0].tolist()]


def refusal_of(run):
    try:
        run()
    except sp.UsageError as error:
        return str(error)
    return None


def naive_uses():
    accelerator, loaders = Accelerator(cpu=True), [SPLIT.batch(size).loader() for size in (4, 2)]
    accelerator.register_for_checkpointing(loaders[0])
    seen = next(iter(loaders[0]))["x"].tolist()
    accelerator.save_state(FOLDER / "registered")
    accelerator.wait_for_everyone()
    (accelerator := Accelerator(cpu=True)).register_for_checkpointing(loaders[1])
    accelerator.load_state(FOLDER / "registered")
    yield "registered", seen + [x for batch in loaders[1] for x in batch["x"].tolist()]

    def prepared(pipe, dispatch, workers):
        loader = pipe.loader(workers, batch_size=5)
        options = {"put_on_device": True, "dispatch_batches": dispatch}
        return prepare_data_loader(loader, torch.device("cpu"), **options)

    for name, pipe in {"split": SPLIT, "whole": DATA.split_by_worker()}.items():
        once = {"kind": Trainer, "num_train_epochs": 1, "per_device_train_batch_size": 10}
        runs = [partial(train, "naive", pipe, **once)]
        runs += [partial(list, prepared(pipe, d, n)) for d in (True, False) for n in (0, 1)]
        yield f"naive, {name}", list(map(refusal_of, runs))

    (pipe := DATA.shuffle(60)).set_epoch(5)
    yield "own epoch", [[b["x"].tolist() for b in prepared(pipe, False, 0)] for _ in range(2)]

    def overriding(step):
        samples = sp.from_iterable([{"x": x, "labels": 0} for x in range(SAMPLES)])
        pipe = samples.split_by_rank().shuffle(30).batch(8)
        return train("overriding", pipe, step, Overriding)["seen"]

    yield "overriding", [overriding(step) for step in (None, 4, 5)]


class TensorParallel(PipeTrainer):
    def get_tp_size(self):  # Accelerate allows the real thing only on accelerators
        return 2


def model_parallelism():
    def run(pipe):
        trainer = TensorParallel(Model(), arguments(), train_dataset=pipe)
        trainer.log = lambda *_: None
        labels = [x for batch in trainer.get_train_dataloader() for x in batch["x"].tolist()]
        return [labels, trainer.predict(pipe).predictions.ravel().tolist()]

    yield "tensor parallel", [run(DATA), run(SPLIT)]
    by_all = DATA.split_by_rank(group=torch.distributed.group.WORLD)
    yield "split among all", refusal_of(partial(run, by_all))


if __name__ == "__main__":
    parts = (training, refusals, model_parallelism, evaluation, generation, naive_uses)
    results = {name: value for part in parts for name, value in part()}
    results["accelerate"] = labels_of(accelerate_train.main, FOLDER, BATCH_SIZE)
    put_results(FOLDER, os.environ["RANK"], results)
