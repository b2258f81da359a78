"""TRL's trainers take the same steps on a pipe as on a Dataset."""

import os
import pickle
from importlib import import_module

import pytest
import torch
from frameworks.test_packed_models import TEMPLATE, one_by_one, rows, tiny, tokenizer_with

import shardpipes as sp

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]


@pytest.fixture(autouse=True)
def trl(monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setitem(os.environ, "HF_HUB_DISABLE_TELEMETRY", "1")
    return pytest.importorskip("trl")


def trainer_of(method, data, folder, size=6, **options):
    """A trainer of TRL, which for a pipe also inherits from PipeTrainer."""
    trl, kinds = import_module("trl"), ()
    if isinstance(data, sp.Pipe):
        kinds = (import_module("shardpipes.frameworks.transformers").PipeTrainer,)
    kind = type("Mixed", (*kinds, getattr(trl, f"{method}Trainer")), {})
    options |= {"per_device_train_batch_size": size, "optim": "sgd", "learning_rate": 0.1}
    options |= {"save_strategy": "no", "use_cpu": True, "bf16": False, "num_train_epochs": 1}
    tokenizer = tokenizer_with(TEMPLATE.replace("BEGIN", "").replace("END", ""))
    tokenizer.eos_token = "</s>"
    reference = {"ref_model": tiny(vocab_size=300)} if method == "DPO" else {}
    return kind(
        tiny(vocab_size=300),
        args=getattr(trl, f"{method}Config")(str(folder), **options),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
        **reference,
    )


def said(role, text):
    return [{"role": role, "content": text}]


SAMPLES = {
    "text": lambda n: {"text": "yes no " * n},
    "ids": lambda n: {"input_ids": [5, 6] * n, "completion_mask": [0, 1] * n},
    "messages": lambda n: {"messages": said("user", "yes" * n) + said("assistant", "no")},
    "completion": lambda n: {"prompt": "? " * 3 * n, "completion": "no"},
    "preference": lambda n: {
        "prompt": said("user", "?" * 3 * n),
        "chosen": said("assistant", "yes"),
        "rejected": said("assistant", "no" * n),
    },
}


@pytest.mark.parametrize("form", SAMPLES)
def test_a_pipe_trains_as_a_dataset_does(form, tmp_path):
    """The longest prompts fill `max_length`, so TRL leaves those samples out."""
    from datasets import Dataset

    samples, method = list(map(SAMPLES[form], range(1, 7))), "DPO" if "pref" in form else "SFT"
    ours, theirs = (
        trainer_of(method, data, tmp_path, max_length=24)
        for data in (sp.from_iterable(samples), Dataset.from_list(samples))
    )
    assert ours.train().training_loss == pytest.approx(theirs.train().training_loss, rel=1e-4)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())
    expected = pytest.approx(theirs.evaluate()["eval_loss"], rel=1e-4)
    assert ours.evaluate()["eval_loss"] == expected
    assert ours.evaluate(sp.from_iterable(samples))["eval_loss"] == expected
    copy = pickle.loads(pickle.dumps(ours.train_dataset))  # as for a spawned worker
    assert next(iter(copy)) == next(iter(ours.train_dataset))


@pytest.mark.parametrize("batched", [False, True])
def test_packed_rows_are_taken_as_they_are(batched, tmp_path):
    pipe = rows().batch(3) if batched else rows()
    trainer = trainer_of("SFT", pipe, tmp_path, max_length=4)
    expected = pytest.approx(one_by_one(trainer.model).item(), rel=1e-5)
    assert trainer.train().training_loss == expected


def test_a_step_whose_answers_are_all_cut_off_changes_nothing(tmp_path):
    pipe = sp.from_iterable([SAMPLES["completion"](9)])
    trainer = trainer_of("SFT", pipe, tmp_path, max_length=8)
    assert trainer.train().training_loss == 0
    torch.testing.assert_close(trainer.model.state_dict(), tiny(vocab_size=300).state_dict())


@pytest.mark.parametrize("option", ["packing", "shuffle_dataset"])
def test_what_is_the_job_of_the_pipe_is_refused(option, tmp_path):
    with pytest.raises(sp.UsageError, match=f"{option}=True"):
        trainer_of("SFT", sp.from_iterable([{"text": "yes"}]), tmp_path, **{option: True})
