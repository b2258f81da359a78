"""PipeTrainer and Accelerate on two CPU processes."""

from importlib import import_module
from importlib.util import find_spec

import pytest
from scripts import EXAMPLES
from support.frameworks import SAMPLES, assert_covered_and_reshuffled, assert_examples_run, launch

import shardpipes as sp

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers"),
]

TRAININGS = ["samples", "worker split", "batches", "limited stream", "stream"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("transformers")


@pytest.fixture(scope="module")
def runs(folder):
    return launch("with_transformers.py", folder)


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


def test_the_batch_size_and_the_accumulation_may_change(runs):
    pairs = zip(runs["samples"], runs["resized"], strict=True)
    assert_covered_and_reshuffled([whole["seen"][:5] + rest["seen"] for whole, rest in pairs])


@pytest.mark.parametrize("step", [2, 4, 6])
@pytest.mark.parametrize("dropped", [0, 10])
def test_two_ranks_resume_on_one_and_with_fewer_samples(step, dropped, runs, folder, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", str(folder)])
    monkeypatch.syspath_prepend(EXAMPLES)
    script = import_module("scripts.with_transformers")

    def train(pipe, checkpoint, **options):
        arguments = script.arguments("alone", **options)
        trainer = script.PipeTrainer(model := script.Model(), arguments, train_dataset=pipe)
        trainer.train(str(checkpoint))
        return model.seen

    data = script.DATA.select(range(dropped, SAMPLES)) if dropped else script.DATA
    pipe = data.shuffle(60).allow_changes()
    saving = {"save_strategy": "steps", "save_steps": 1}
    rest = train(pipe, folder / f"samples/checkpoint-{step}", **saving)
    before = [x for rank in runs["samples"] for batch in rank["seen"][:step] for x in batch]
    seen = [x for x in before if x >= dropped] + [x for batch in rest for x in batch]
    assert sorted(seen) == sorted([*range(dropped, SAMPLES)] * 3)
    assert train(pipe, folder / f"alone/checkpoint-{step + 1}") == rest[1:]
    assert train(pipe, folder / f"alone/checkpoint-{step + 1}", max_steps=step + 9) == rest[1:9]


def test_what_cannot_be_exact_is_refused(runs):
    assert "ignore_data_skip" in runs["other size"][0]
    assert "shuffle(60)" in runs["other chain"][0]
    assert "[2, 1] batches" in runs["uneven"][0]


@pytest.mark.parametrize(
    "variant", ["samples", "split", "batches", "one batch", "stream", "split stream", "masked"]
)
def test_evaluation_counts_each_sample_once(variant, runs):
    for found in runs[f"evaluated {variant}"]:
        assert found["loss"] == pytest.approx(9)  # the mean of 0 to 18
        assert [x for (x,) in found["order"]] == sorted(found["labels"]) == list(range(19))


def test_metrics_by_batch_learn_which_is_the_last(runs):
    assert runs["metrics by batch"] == [[[8, False], [8, False], [3, True]]] * 2


def test_a_seq2seq_trainer_generates_once_for_each_sample(runs):
    assert runs["generated"] == [[11, list(range(2, 13))]] * 2


def test_a_second_split_is_refused_on_every_rank(runs):
    assert runs["naive, whole"] == [[None] * 5] * 2
    assert all("so only 1/2" in message for rank in runs["naive, split"] for message in rank)


def test_a_prepared_loader_keeps_the_epoch_of_its_pipe(runs):
    (pipe := sp.from_iterable(range(SAMPLES)).shuffle(60).batch(5)).set_epoch(5)
    batches = [batch.tolist() for batch in pipe]
    assert runs["own epoch"] == [[batches[rank::2]] * 2 for rank in (0, 1)]


def test_an_overridden_loader_follows_the_epoch_of_a_resumed_trainer(runs):
    for whole, at_an_end, within in runs["overriding"]:
        assert (at_an_end, within) == (whole[4:], whole[5:])


def test_the_parts_of_one_model_get_equal_batches(runs):
    assert runs["tensor parallel"] == [[[list(range(SAMPLES))] * 2] * 2] * 2
    assert all("equal batches" in message for message in runs["split among all"])


def test_accelerate_saves_and_loads_a_registered_loader(runs):
    assert sorted(x for rank in runs["registered"] for x in rank) == list(range(SAMPLES))


def test_the_accelerate_example_covers_the_data_and_reshuffles(runs):
    assert_covered_and_reshuffled(runs["accelerate"])


def test_the_docstring_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_examples_run(import_module("shardpipes.frameworks.transformers"))
