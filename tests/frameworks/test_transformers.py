"""PipeTrainer and Accelerate on two CPU processes."""

from importlib import import_module
from importlib.util import find_spec

import pytest
from support.frameworks import assert_covered_and_reshuffled, assert_examples_run, launch

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers"),
]

TRAININGS = ["samples", "worker split", "batches", "limited stream", "stream"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return launch("with_transformers.py", tmp_path_factory.mktemp("transformers"))


@pytest.mark.parametrize("variant", TRAININGS)
def test_training_covers_the_data_and_reshuffles(variant, runs):
    assert_covered_and_reshuffled([rank["seen"] for rank in runs[variant]])


@pytest.mark.parametrize("variant", TRAININGS)
def test_training_resumes_exactly(variant, runs):
    # How many batches were trained on before each checkpoint that the script resumes from.
    done = {"samples": range(1, 12), "worker split": [3, 4, 7, 8, 11], "stream": range(1, 9)}
    for whole in runs[variant]:
        for resumed, count in zip(whole["resumed"], done.get(variant, [1, 4, 7, 10]), strict=True):
            assert resumed["seen"] == whole["seen"][count:]
            assert resumed["weight"] == whole["weight"]


def test_what_cannot_be_exact_is_refused(runs):
    assert "ignore_data_skip" in runs["other size"][0]
    assert "shuffle(60)" in runs["other chain"][0]
    assert "[2, 1] batches" in runs["uneven"][0]


@pytest.mark.parametrize(
    "variant", ["samples", "split", "batches", "one batch", "stream", "split stream"]
)
def test_evaluation_counts_each_sample_once(variant, runs):
    for found in runs[f"evaluated {variant}"]:
        assert found["loss"] == pytest.approx(9)  # the mean of 0 to 18
        assert [x for (x,) in found["order"]] == found["labels"]
        in_order = sorted(found["labels"]) if variant == "split stream" else found["labels"]
        assert in_order == list(range(19))


def test_metrics_by_batch_learn_which_is_the_last(runs):
    assert runs["metrics by batch"] == [[[8, False], [8, False], [3, True]]] * 2


def test_a_seq2seq_trainer_generates_once_for_each_sample(runs):
    assert runs["generated"] == [[11, list(range(2, 13))]] * 2


def test_a_second_split_is_named_and_none_is_advised(runs):
    for name in ("split", "whole"):
        cases = [runs[f"naive Trainer, {name}"][0]]
        cases += [*runs[f"prepared True, {name}"][0], *runs[f"prepared False, {name}"][0]]
        for messages in cases:
            assert len(messages) == (name == "split"), messages
            assert all("split_by_rank(), so only 1/2" in message for message in messages)


def test_an_overridden_loader_that_replays_an_epoch_is_named(runs):
    fresh, *resumed = runs["overriding"][0]
    assert fresh == []
    for messages in resumed:
        assert any("Trainer is in epoch 1, but the pipe starts epoch 0" in m for m in messages)


def test_the_accelerate_example_covers_the_data_and_reshuffles(runs):
    assert_covered_and_reshuffled(runs["accelerate"])


def test_the_docstring_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_examples_run(import_module("shardpipes.frameworks.transformers"))
