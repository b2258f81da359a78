"""PipeDataModule, on two CPU processes and on one."""

from importlib import import_module

import pytest
import torch
from scripts import EXAMPLES
from support.frameworks import (
    BATCH_SIZE,
    STEPS,
    assert_covered_and_reshuffled,
    assert_examples_run,
    labels_of,
    launch,
)
from torch.utils.data import DataLoader

import shardpipes as sp
from shardpipes.recipes import cifar

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def module():
    pytest.importorskip("lightning")
    return import_module("shardpipes.frameworks.lightning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lightning")


@pytest.fixture(scope="module")
def runs(module, folder):
    return launch("with_lightning.py", folder)


def test_training_covers_the_data_and_reshuffles(runs):
    for variant in ("plain", "stream", "limited stream"):
        assert_covered_and_reshuffled(runs[variant])
    assert runs["validated"] == runs["accumulated"] == runs["reloaded"] == runs["plain"]


@pytest.mark.parametrize(
    ("variant", "steps", "updates"),
    [
        ("plain", STEPS, range(1, 10)),
        ("validated", STEPS, range(1, 10)),
        ("accumulated", STEPS, [2, 3, 5, 6, 8, 9]),
        ("reloaded", STEPS, range(1, 10)),
        ("shortened", 2, range(1, 7)),
        ("stream", 6, range(1, 19)),
        ("limited stream", 6, range(1, 19)),
    ],
)
def test_training_resumes_from_every_checkpoint(variant, steps, updates, runs):
    for update, batches in enumerate(updates, 1):
        rest = [labels[batches:] for labels in runs[variant]]
        if "stream" not in variant or update % 2 == 0:
            assert runs[f"{variant} batch-step={update}"] == rest, update
        if batches % steps == 0:
            assert runs[f"{variant} epoch-step={update}"] == rest, update


def test_the_batch_size_may_change(runs):
    assert_covered_and_reshuffled(runs["resized at an end"], epochs=2)
    # The recipe drops a short last batch, so a whole epoch in batches of 20 has only one.
    for size, steps, whole, epochs in [(5, 10, 10, 3), (20, 2, 1, 2)]:
        pairs = list(zip(runs["plain"], runs[f"resized to {size}"], strict=True))
        assert [len(after) for _, after in pairs] == [steps, steps]
        covering = [before[:4] + after[:whole] for before, after in pairs]
        assert_covered_and_reshuffled(covering, epochs)


@pytest.mark.parametrize("step", [1, 5])
def test_two_ranks_resume_on_one_and_validate_after_each_epoch(step, runs, folder, monkeypatch):
    from lightning import Trainer

    monkeypatch.syspath_prepend(EXAMPLES)
    validated = []

    class Model(import_module("lightning_train").Model):
        def validation_step(self, batch):
            validated.append(self.current_epoch)

    pipe = cifar.train(folder / "train", BATCH_SIZE)
    data = import_module("shardpipes.frameworks.lightning").PipeDataModule(pipe, pipe.take(1))
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    trainer = Trainer(accelerator="cpu", max_epochs=3, num_sanity_val_steps=0, **quiet)
    path = folder / f"plain/batch-step={step}.ckpt"
    rest = labels_of(trainer.fit, Model(), datamodule=data, ckpt_path=path)
    before = [batch for pair in zip(*runs["plain"], strict=True) for batch in pair][: 2 * step]
    assert_covered_and_reshuffled([before + rest])
    assert validated == list(range(step // STEPS, 3))
    assert trainer.reload_dataloaders_every_n_epochs == 0


def test_the_example_runs(runs, folder, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(folder)
    main = import_module("lightning_train").main
    assert_covered_and_reshuffled([labels_of(main, folder, batch_size=BATCH_SIZE)])


def test_test_and_predict_get_their_pipes(module):
    from lightning import LightningModule, Trainer

    class Model(LightningModule):
        def test_step(self, batch):
            self.log("sum", batch.sum().float(), reduce_fx="sum", batch_size=1)

        def predict_step(self, batch):
            return batch.tolist()

    pipe = sp.from_iterable(range(5)).batch(2)
    data = module.PipeDataModule(test=pipe, predict=pipe.take(2))
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    assert trainer.test(Model(), datamodule=data, verbose=False) == [{"sum": 10}]
    assert trainer.predict(Model(), datamodule=data) == [[0, 1], [2, 3]]


def fit(make_loader, checkpoint=None, folder=None, estimates=False, **options):
    """The batches of three epochs with validation. With `folder`, it saves at every chance."""
    from lightning import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    seen = []

    class Model(LightningModule):
        def training_step(self, batch):
            seen.append(batch.tolist())
            return self.weight * batch.sum()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            assert not estimates or self.trainer.estimated_stepping_batches == 9
            return torch.optim.SGD(self.parameters(), 0.1)

    (model := Model()).weight = torch.nn.Parameter(torch.zeros(()))
    saving = [("batch-{step}", 1), ("epoch-{step}", None)] if folder else []
    callbacks = [
        ModelCheckpoint(folder, n, save_top_k=-1, every_n_train_steps=k) for n, k in saving
    ]
    options |= dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    options |= {"callbacks": callbacks, "enable_checkpointing": bool(folder), "max_epochs": 3}
    train, val = sp.from_iterable(range(6)).shuffle(6), sp.from_iterable(range(4)).batch(2)
    Trainer(accelerator="cpu", **options).fit(
        model, make_loader(train), val.loader(), ckpt_path=checkpoint
    )
    return seen


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
@pytest.mark.parametrize(
    ("make_loader", "options"),
    [
        (lambda pipe: pipe.batch(2).loader(), {}),
        (lambda pipe: pipe.batch(2).loader(), {"estimates": True}),
        (lambda pipe: pipe.batch(2).loader(1), {"reload_dataloaders_every_n_epochs": 2}),
        (lambda pipe: pipe.batch(2).loader(), {"reload_dataloaders_every_n_epochs": 1}),
        (lambda pipe: DataLoader(pipe, 2, num_workers=1, persistent_workers=True), {}),
    ],
)
def test_a_plain_loader_follows_lightning(make_loader, options, module, tmp_path):
    pipe = sp.from_iterable(range(6)).shuffle(6).batch(2)
    expected = [batch.tolist() for _ in range(3) for batch in pipe]
    assert fit(make_loader, folder=tmp_path, **options) == expected
    for path in sorted(tmp_path.iterdir()):
        done = int(path.stem.partition("=")[2])
        assert fit(make_loader, path, **options) == expected[done:], path.stem


def test_mistakes_are_refused(module):
    with pytest.raises(sp.UsageError, match="val must be a pipe"):
        module.PipeDataModule(val=[1])
    with pytest.raises(sp.UsageError, match="in_order"):
        module.PipeDataModule(in_order=False)


def test_the_docstring_runs(module):
    assert_examples_run(module)
