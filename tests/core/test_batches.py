"""What batches hold, and how they reach a device."""

import collections

import numpy as np
import pytest
import torch
from support.chains import flat, run

import shardpipes as sp

numbers = sp.from_iterable(range(10))


def test_batch_types():
    Pair = collections.namedtuple("Pair", "a b")
    image = torch.zeros(4, 5, 3, dtype=torch.uint8).permute(2, 0, 1)
    samples = [
        {
            "int": n, "float": n / 2, "bool": n > 0, "str": "s", "bytes": b"b", "huge": 2**63 * n,
            "array": np.full((2, 3), n, ">i2")[:, ::-1], "ragged": np.zeros(n), "image": image,
            "pair": Pair(n, "p"), **({"optional": 1} if n else {}),
        }
        for n in range(2)
    ]  # fmt: skip
    (batch,) = sp.from_iterable(samples).batch(2)
    kinds = [batch[name].dtype for name in ("int", "float", "bool", "array")]
    assert kinds == [torch.int64, torch.float64, torch.bool, torch.int16]
    assert (batch["str"], batch["bytes"]) == (["s"] * 2, [b"b"] * 2)
    assert batch["huge"] == [0, 2**63] and batch["optional"] == [None, 1]
    assert [len(part) for part in batch["ragged"]] == [0, 1]
    assert batch["image"].is_contiguous(memory_format=torch.channels_last)
    assert batch["pair"].a.tolist() == [0, 1] and batch["array"][1].tolist() == [[1] * 3] * 2


def test_ragged_and_json_fields_stay_lists_when_they_happen_to_agree(tmp_path):
    sp.write_paged([{"x": np.zeros(n + 1), "meta": {"n": n}} for n in range(3)], tmp_path)
    pipe = sp.list_shards(tmp_path).read_paged()
    for chain in (pipe, pipe.filter(len), pipe.decode(on_error="replace")):
        assert {type(value) for batch in chain.batch(1) for value in batch.values()} == {list}


def test_unbatch_undoes_batch_and_notices_a_changed_size():
    samples = [{"x": np.full(2, n), "n": n, "s": str(n)} for n in range(7)]
    batches = sp.from_iterable(samples).batch(3)
    assert run(batches.unbatch()) == run(batches.filter(len).unbatch()) == run(samples)
    assert isinstance(batches.unbatch().peek()["x"], np.ndarray)
    with pytest.raises(sp.DataError, match="use flat_map"):
        run(numbers.batch(3).map(lambda batch: batch[1:]).unbatch())


def test_batch_by_length_keeps_the_budget_and_pads_little():
    lengths = np.random.default_rng(0).integers(1, 100, 2000).tolist()
    source = sp.from_iterable([{"ids": np.ones(n, np.int64), "n": n} for n in lengths])
    batches = list(source.batch_by_length(400, length="ids", max_size=50, collate=sp.Pad()))
    assert sorted(flat(batches, "n")) == sorted(lengths)
    assert flat(batches, "ids_length") == flat(batches, "n")
    assert all(b["ids"].numel() <= 400 and len(b["n"]) <= 50 for b in batches)
    assert sum(b["ids"].sum() for b in batches) > 0.95 * sum(b["ids"].numel() for b in batches)
    with pytest.raises(sp.DataError, match="more than max_tokens=50"):
        run(source.batch_by_length(50, length="ids"))


def test_pad():
    batch = sp.Pad(value=-1, multiple=4)([{"x": [1, 2], "s": "a"}, {"x": [], "s": "b"}])
    assert run([batch]) == [{"s": ["a", "b"], "x": [[1, 2, -1, -1], [-1] * 4], "x_length": [2, 0]}]


def test_batches_that_span_inputs_keep_their_types(tmp_path):
    pipes = []
    for number in range(2):
        data = {"x": np.full((3, 2), number, np.float16), "y": np.arange(3, dtype=np.int32)}
        sp.write_paged(data, tmp_path / str(number))
        pipes.append(sp.list_shards(tmp_path / str(number)).read_paged())
    batches = list(sp.concat(pipes).batch(2))
    assert {(b["x"].dtype, b["y"].dtype) for b in batches} == {(torch.float16, torch.int32)}
    assert flat(batches, "y") == [0, 1, 2] * 2 and flat(batches, "x") == [[0, 0]] * 3 + [[1, 1]] * 3


def test_stored_scalars_keep_their_types_on_every_path(tmp_path):
    data = {"x": np.arange(6, dtype=np.float32), "y": np.arange(6, dtype=np.uint8)}
    sp.write_paged(data, tmp_path)
    pipe, swapped = (sp.list_shards(tmp_path).read_paged(list(names)) for names in ("xy", "yx"))
    for chain in (
        pipe.filter(len),
        pipe.decode(on_error="replace"),
        pipe.decode(on_error="skip").shuffle(4),
        pipe.split_by_rank(mask="valid").filter(len),
        sp.mix([pipe, swapped]),
        sp.concat([pipe.filter(len), swapped]),
    ):
        kinds = {(batch["x"].dtype, batch["y"].dtype) for batch in chain.batch(4)}
        assert kinds == {(torch.float32, torch.uint8)}
    halves = sp.concat([pipe, pipe.map(lambda y: y / 2, field="y")]).filter(len).batch(12)
    assert halves.peek()["y"][-1] == 2.5


def test_to_device_moves_nested_tensors():
    pipe = sp.from_iterable([{"x": np.ones(2), "y": [torch.ones(1), "s"]}])
    for items in (
        pipe.to_device("meta"),
        pipe.loader(device="meta"),
        pipe.loader(1, device="meta"),
    ):
        (item,) = items
        assert item["x"].is_meta and item["y"][0].is_meta and item["y"][1] == "s"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batches_arrive_whole_on_the_gpu():
    pipe = (
        sp.from_iterable(range(200)).split_by_worker().map(lambda n: np.full(1 << 18, n)).batch(4)
    )
    for items in (pipe.to_device("cuda"), pipe.loader(2, device="cuda")):
        means = torch.cat([batch.double().mean(1) for batch in items])
        assert means.is_cuda and means.tolist() == list(range(200))
