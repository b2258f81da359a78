"""What the tests of frameworks share."""

import doctest

import numpy as np
import pytest
import torch
from scripts import TESTS, results_of, torchrun

import shardpipes as sp

SAMPLES, BATCH_SIZE, STEPS = 60, 10, 3


def launch(script, folder):
    """The results of a script on two ranks, which finds CIFAR-like data in `folder`."""
    images = np.zeros((SAMPLES, 3, 32, 32), np.uint8)
    sp.write_paged({"image": images, "label": np.arange(SAMPLES)}, folder / "train")
    torchrun(2, TESTS / "scripts" / script, folder, log=folder / "log")
    return results_of(folder, 2)


def labels_of(run, *args, **kwargs):
    """The labels of each step of an example."""
    seen, loss = [], torch.nn.functional.cross_entropy
    with pytest.MonkeyPatch.context() as patch:
        record = lambda x, y: seen.append(y.tolist()) or loss(x, y)  # noqa: E731
        patch.setattr(torch.nn.functional, "cross_entropy", record)
        run(*args, **kwargs)
    return seen


def assert_covered_and_reshuffled(batches_of_ranks, epochs=3):
    ranks = [np.reshape(np.concatenate(batches), (epochs, -1)) for batches in batches_of_ranks]
    orders = np.concatenate(ranks, axis=1)
    assert np.sort(orders).tolist() == [list(range(SAMPLES))] * epochs
    assert len(np.unique(orders, axis=0)) == epochs


def assert_examples_run(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed
