"""Writing the results of a model: each sample is computed once, and rounding does no harm."""

import numpy as np
import pytest
import torch

import shardpipes as sp
from shardpipes.recipes import latents


class Encoder:
    def __init__(self, scale=1.0, fails_at=None):
        self.seen, self.calls, self.scale, self.fails_at = [], [], scale, fails_at

    def __call__(self, columns):
        if len(self.seen) > (self.fails_at or 1 << 60):
            raise RuntimeError("out of memory")
        self.seen += columns["i"].tolist()
        self.calls.append(len(columns["i"]))
        return {"i": columns["i"], "z": (1 + columns["i"][:, None].expand(-1, 8)) * self.scale}


def samples(count):
    return sp.from_iterable([{"i": i} for i in range(count)]).split_by_rank()


FORMS = {
    "map_batches": lambda pipe, fn: pipe.map_batches(fn, 16),
    "unbatch": lambda pipe, fn: pipe.batch(16).map(fn).unbatch(),
}


def assert_whole(folder, count):
    (batch,) = sp.list_shards(folder).read_paged().batch(count)
    assert batch["i"].tolist() == list(range(count)) and batch["z"].dtype == torch.float32
    assert torch.allclose(batch["z"][:, 0], batch["i"] + 1.0, rtol=0.01)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("count", "shard_bytes"), [(5, 1 << 20), (2001, 1 << 20), (201, 200)])
def test_each_sample_is_computed_once(tmp_path, form, count, shard_bytes):
    sp.write_paged(FORMS[form](samples(count), fn := Encoder()), tmp_path, shard_bytes=shard_bytes)
    assert sorted(fn.seen) == list(range(count)) and max(fn.calls) <= 16
    assert_whole(tmp_path, count)


@pytest.mark.parametrize("form", FORMS)
def test_parts_share_the_work_and_may_round_differently(tmp_path, form):
    encoders = [Encoder(), Encoder(1.001)]
    for part, fn in enumerate(encoders):
        sp.write_paged(FORMS[form](samples(201), fn), tmp_path, part=(part, 2))
    counts = [len(fn.seen) for fn in encoders]
    assert sum(counts) < 1.1 * 201 and min(counts) > 90
    assert_whole(tmp_path, 201)


@pytest.mark.parametrize("form", FORMS)
def test_a_write_resumes_with_the_same_model_only(tmp_path, form):
    with pytest.raises(sp.DataError, match="out of memory"):
        sp.write_paged(FORMS[form](samples(2000), first := Encoder(fails_at=1000)), tmp_path)
    with pytest.raises(sp.UsageError, match="other values of 'z'"):
        sp.write_paged(FORMS[form](samples(2000), Encoder(2.0)), tmp_path)
    sp.write_paged(FORMS[form](samples(2000), second := Encoder(1.001)), tmp_path)
    assert len(first.seen) + len(second.seen) < 1.05 * 2000
    assert_whole(tmp_path, 2000)


def test_a_model_that_draws_gets_groups_and_writes_the_same_with_any_workers(tmp_path):
    def noisy(columns):
        return {
            "z": torch.randn(len(columns["i"]), 2),
            "of": [len(columns["i"])] * len(columns["i"]),
        }

    pipe = samples(3000).map_batches(noisy, 16)
    sp.write_paged(pipe, tmp_path / "a")
    sp.write_paged(pipe, tmp_path / "b", workers=2)
    a, b = ([file.read_bytes() for file in sorted(tmp_path.glob(f"{n}/*"))] for n in "ab")
    assert a == b and np.mean([sample["of"] for sample in sp.open_dataset(tmp_path / "a")]) > 15


def test_write_tar_computes_each_sample_once(tmp_path):
    sp.write_tar(samples(50).map_batches(fn := Encoder(), 16), tmp_path)
    assert fn.calls == [16, 16, 16, 2]


def test_the_latents_recipe_reads_the_result(tmp_path):
    sp.write_paged(samples(40).map_batches(Encoder()), tmp_path)
    assert latents.train(tmp_path, 4).peek()["z"].shape == (4, 8)
    assert latents.val(tmp_path, 4, shapes={"z": (8,)}).peek()["z"][:, 0].tolist() == [1, 2, 3, 4]
    with pytest.raises(sp.UsageError, match="has the shape"):
        latents.val(tmp_path, 4, shapes={"z": (3,)})
