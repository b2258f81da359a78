"""A field keeps its values, its type and its metadata in every batch."""

import json
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import shardpipes as sp

BIG = 2**53 + 1


def batch_of(values, **options):
    return sp.from_iterable([{"v": v} for v in values]).batch(len(values), **options).peek()["v"]


def test_integers_are_never_rounded():
    for values in ([BIG, 0.5], [np.int64(BIG), np.float32(1)], [np.uint64(2**64 - 1), np.int8(-1)]):
        assert batch_of(values) == values
    assert batch_of([2**53, 0.5]).tolist() == [2**53, 0.5] and batch_of([1e300, 1]).ndim == 1
    assert batch_of([[1, 2], [0.5]], collate=sp.Pad()).tolist() == [[1, 2], [0.5, 0]]
    for values in ([[BIG, 0.5]], [[2**24 + 1], [0.5]], [[2**64]]):
        with pytest.raises(sp.DataError, match="cannot pad field 'v'"):
            batch_of(values, collate=sp.Pad())


@pytest.mark.parametrize(
    ("last", "fix"), [(0.5, "such as float"), (None, r"lists=\['v'\]"), (np.ones(2), "lists=")]
)
def test_a_type_that_changes_between_batches_is_said_once(last, fix):
    pipe = sp.from_iterable([{"v": v} for v in [1, 2, 3, last, 5, last]])
    for chain in (pipe, pipe.filter(len)):
        with pytest.warns(UserWarning, match=rf"batch\['v'\] was torch.int64.*{fix}") as warned:
            list(chain.batch(2))
        assert len(warned) == 1


def test_listed_fields_are_lists_on_every_path(tmp_path):
    sp.write_paged({"boxes": np.ones((5, 2, 4), np.float32), "n": np.arange(5)}, tmp_path)
    pipe = sp.list_shards(tmp_path).read_paged()
    chains = [pipe, pipe.filter(len), pipe.map(dict), pipe.decode(on_error="replace")]
    with warnings.catch_warnings(action="error"):
        for chain in [*chains, sp.concat([pipe, pipe])]:
            for batch in chain.batch(2, lists=["boxes"]):
                assert list(batch) == ["boxes", "n"] and type(batch["boxes"]) is list
                assert torch.stack(batch["boxes"]).shape == (len(batch["n"]), 2, 4)
        _, targets = pipe.map(lambda s: (s["n"], s)).batch(2, lists="n").peek()
        padded = pipe.batch(2, collate=sp.Pad(), lists=["boxes"]).peek()
    assert targets["n"] == [0, 1]
    assert padded.keys() == {"boxes", "n"} and type(padded["boxes"]) is list
    assert pipe.batch(2, lists=[]).checkpoint(0, 0) == pipe.batch(2).checkpoint(0, 0)
    with pytest.raises(sp.UsageError, match="lists names 'box'"):
        pipe.batch(2, lists=["box"])


def annotated(n, canvas=(200, 200)):
    tv = pytest.importorskip("torchvision.tv_tensors")
    sample = {
        "image": tv.Image(torch.full((3, 200, 200), n, dtype=torch.uint8)),
        "mask": tv.Mask(torch.full((4, 4), n)),
        "boxes": tv.BoundingBoxes(torch.full((2, 4), n), format="XYWH", canvas_size=canvas),
    }
    if hasattr(tv, "KeyPoints"):  # since torchvision 0.23
        sample["points"] = tv.KeyPoints(torch.full((2, 2), n), canvas_size=canvas)
    return sample


def test_tensor_subclasses_keep_their_class_and_metadata():
    samples = [annotated(n) for n in range(4)]
    pipe = sp.from_iterable(samples).split_by_worker()
    batches = [*pipe.batch(2), *pipe.batch(2).loader(2), *pipe.batch(2, collate=sp.Pad())]
    for item in [*batches, *pipe.batch(2).unbatch()]:
        for name, model in samples[0].items():
            assert (type(item[name]), vars(item[name])) == (type(model), vars(model))
    assert [batch["image"][:, 0, 0, 0].tolist() for batch in batches] == [[0, 1], [2, 3]] * 3
    assert [item["boxes"].tolist() for item in pipe.batch(2).unbatch()][3] == [[3] * 4] * 2


def test_the_writer_says_that_it_drops_metadata(tmp_path):
    with pytest.warns(UserWarning, match=r"'boxes' is stored as plain arrays.*canvas_size"):
        sp.write_paged([{"boxes": annotated(0)["boxes"]}], tmp_path, workers=1)


def test_metadata_that_differs_is_not_merged():
    boxes = [annotated(0, (n, n))["boxes"] for n in (5, 6)]
    assert [each.canvas_size for each in batch_of(boxes)] == [(5, 5), (6, 6)]
    with pytest.warns(UserWarning, match="plain tensor of field 'v'"):
        assert type(batch_of(boxes, collate=sp.Pad())) is torch.Tensor


@pytest.mark.parametrize(
    ("dtype", "value", "wanted"),
    [
        ("uint16", -100, torch.int64),
        ("uint64", -100, torch.int64),
        ("int8", 200, torch.int64),
        ("bool", -1, torch.int64),
        ("int32", 0.5, torch.float64),
        ("int32", -np.inf, torch.float64),
        ("float16", -1e9, torch.float32),
        ("float16", 50257, torch.float32),
        ("uint8", 255, torch.uint8),
        ("int16", np.float32(-100), torch.int16),
        ("float16", -np.inf, torch.float16),
        ("bool", 0, torch.bool),
    ],
)
def test_pad_widens_a_dtype_that_cannot_hold_the_value(dtype, value, wanted):
    batch = batch_of([np.ones(1, dtype), np.ones(2, dtype)], collate=sp.Pad(value=value))
    assert (batch.dtype, batch.tolist()) == (wanted, [[1, value], [1, 1]])


def test_pad_refuses_what_it_cannot_keep():
    with pytest.raises(sp.DataError, match="would change"):
        batch_of([np.array([2**63], np.uint64)], collate=sp.Pad(value=-1))
    with pytest.raises(sp.UsageError, match="a value for 'w'"):
        batch_of([[1]], collate=sp.Pad(value={"w": 1}))


@pytest.mark.parametrize("length", ["ids", lambda item: len(item["ids"])])
def test_rounding_up_stays_within_the_budget(length):
    texts = sp.from_iterable([{"ids": np.ones(4 + n % 70, np.int64)} for n in range(300)])
    batches = list(texts.batch_by_length(1024, length=length, collate=sp.Pad(multiple=64)))
    assert max(batch["ids"].numel() for batch in batches) == 1024
    assert sum(len(batch["ids"]) for batch in batches) == 300
    with pytest.raises(sp.DataError, match="length 65, which Pad makes 128"):
        list(texts.batch_by_length(100, length=length, collate=sp.Pad(multiple=64)))


def test_batches_that_were_within_the_budget_stay_the_same():
    items = [{"ids": [n] * (4 + n % 20), "text": "x" * (n % 7)} for n in range(200)]
    for options in ({"length": "ids", "max_size": 4}, {"length": "text"}):
        orders = [
            [batch["ids"][:, 0].tolist() for batch in pipe]
            for pad in (sp.Pad(), sp.Pad(multiple=32))
            for pipe in [sp.from_iterable(items).batch_by_length(128, collate=pad, **options)]
        ]
        assert orders[0] == orders[1]


@pytest.mark.parametrize("name", ["json", "meta"])
def test_json_objects_are_a_list_from_every_format(tmp_path, name):
    rows = [{name: {"width": n}, "ids": [n]} for n in range(2)]
    sp.write_tar(rows, tmp_path / "tar")
    sp.write_paged(rows, tmp_path / "paged")
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pipes = [sp.list_shards(tmp_path / "tar").read_tar(index=i) for i in (True, False)]
    pipes += [sp.list_shards(tmp_path / "a.jsonl").read_jsonl(index=i) for i in (True, False)]
    pipes += [sp.list_shards(tmp_path / "paged").read_paged()]
    pipes += [sp.list_shards(tmp_path / "a.parquet").read_parquet()]
    for pipe in (each.decode() for each in pipes):
        for chain in (pipe, pipe.map(dict), pipe.filter(len), pipe.decode(on_error="replace")):
            for batch in (chain.batch(2, collate=each).peek() for each in (None, sp.Pad([]))):
                assert batch.get(name, batch.get("meta.json")) == [{"width": 0}, {"width": 1}]


def test_dicts_that_the_program_makes_are_batched_by_their_parts(tmp_path):
    sp.write_paged([{"meta": {"width": n}} for n in range(2)], tmp_path)
    rows = sp.list_shards(tmp_path).read_paged()
    batch = rows.map(lambda s: {"meta": {"x": np.ones(3)}, "target": s["meta"]}).batch(2).peek()
    assert batch["meta"]["x"].shape == (2, 3) and batch["target"]["width"].tolist() == [0, 1]
