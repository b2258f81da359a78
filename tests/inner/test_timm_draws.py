"""The names and magnitudes that timm's policies draw, which pixels do not tell apart."""

import random

import numpy as np
import pytest
from support.distributions import assert_alike, assert_as_often

from shardpipes import augment as A
from shardpipes.codecs.image.operation import Draws

COUNT = 1500


@pytest.mark.parametrize(
    "text",
    [
        "rand-m9-mstd0.5-inc1",
        "rand-m6-n4-mstd101-p0.3",
        "rand-m11-mstd3-mmax12-tweights-n3",
        "rand-t3aw-m5-mstd2",
        "rand-t3a-n1-p1-m5-mstd1",
    ],
)
def test_timms_policies(text, monkeypatch):
    auto_augment = pytest.importorskip("timm.data.auto_augment")
    random.seed(0), np.random.seed(0)
    policy = auto_augment.rand_augment_transform(text)
    for op in policy.ops:
        name = op.name.removesuffix("Increasing").removesuffix("Rel")
        op.level_fn = lambda level, _: (level / 10,)
        op.aug_fn = lambda steps, level, name=name, **_: [*steps, (name, level)]
    theirs = [policy([]) for _ in range(COUNT)]
    monkeypatch.setattr(A.timm, "_matrix", lambda *_: None)
    monkeypatch.setattr(A.timm.Policy, "_step", lambda _, name, level, sign: (name, level))
    operation = A.RandAugment(text)
    ours = [operation._steps(Draws(key, b"test"), 60, 80) for key in range(COUNT)]
    for measure in (len, lambda steps: len(dict(steps))):
        assert_as_often(map(measure, ours), map(measure, theirs))
    ours, theirs = ([step for steps in side for step in steps] for side in (ours, theirs))
    assert_as_often([name for name, _ in ours], [name for name, _ in theirs])
    assert_alike([[level] for _, level in ours], [[level] for _, level in theirs])
