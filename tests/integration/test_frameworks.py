"""The Lightning and Accelerate examples, on two CPU processes."""

from importlib.util import find_spec

import numpy as np
import pytest
from scripts import TESTS, results_of, torchrun

import shardpipes as sp

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]

SAMPLES, STEPS = 60, 3


def run(framework, tmp_path_factory):
    if not find_spec(framework):
        pytest.skip(f"needs {framework}")
    folder = tmp_path_factory.mktemp(framework)
    images = np.zeros((SAMPLES, 3, 32, 32), np.uint8)
    sp.write_paged({"image": images, "label": np.arange(SAMPLES)}, folder / "train")
    torchrun(2, TESTS / "scripts/frameworks.py", framework, folder, log=folder / "log")
    return results_of(folder, 2)


@pytest.fixture(scope="module")
def lightning(tmp_path_factory):
    return run("lightning", tmp_path_factory)


def assert_covered_and_reshuffled(labels):
    epochs = np.reshape(labels, (2, 3, STEPS * 10)).transpose(1, 0, 2).reshape(3, SAMPLES)
    assert (np.sort(epochs) == np.arange(SAMPLES)).all()
    assert len(np.unique(epochs, axis=0)) == 3


def test_accelerate_covers_the_data_and_reshuffles(tmp_path_factory):
    assert_covered_and_reshuffled(run("accelerate", tmp_path_factory)["plain"])


def test_lightning_covers_the_data_and_reshuffles(lightning):
    assert_covered_and_reshuffled(lightning["plain"])
    assert lightning["validated"] == lightning["accumulated"] == lightning["plain"]


@pytest.mark.parametrize("variant", ["plain", "validated", "accumulated"])
@pytest.mark.parametrize("saved_after", ["batch", "epoch"])
def test_lightning_resumes_from_every_checkpoint(variant, saved_after, lightning):
    updates = [2, 3, 5, 6, 8, 9] if variant == "accumulated" else range(1, 10)
    for update, batches in enumerate(updates, 1):
        if saved_after == "batch" or batches % STEPS == 0:
            rest = [labels[batches:] for labels in lightning["plain"]]
            assert lightning[f"{variant} {saved_after}-step={update}"] == rest, update
