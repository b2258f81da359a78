"""Pad and Jagged."""

import json

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import shardpipes as sp


def listed(batch):
    return {name: values.tolist() for name, values in batch.items() if "_length" not in name}


@pytest.mark.parametrize("form", [list, np.array, lambda ids: np.array(ids, "uint16")])
@pytest.mark.parametrize("value", [9, {"input_ids": 9}])
def test_padding_is_masked_and_has_no_label(form, value):
    names = ["input_ids", "labels", "completion_mask"]
    samples = [{name: form([1] * n) for name in names} for n in (3, 1)]
    assert listed(sp.Pad(value=value)(samples)) == {
        "input_ids": [[1, 1, 1], [1, 9, 9]],
        "labels": [[1, 1, 1], [1, -100, -100]],
        "completion_mask": [[1, 1, 1], [1, 0, 0]],
        "attention_mask": [[1, 1, 1], [1, 0, 0]],
    }


def test_padding_may_come_first():
    samples = [{"chosen_input_ids": ids, "labels": ids} for ids in ([5, 6, 7], [], [8])]
    assert listed(sp.Pad(side="left", multiple=4, value={"labels": -1})(samples)) == {
        "chosen_input_ids": [[0, 5, 6, 7], [0, 0, 0, 0], [0, 0, 0, 8]],
        "labels": [[-1, 5, 6, 7], [-1] * 4, [-1, -1, -1, 8]],
        "chosen_attention_mask": [[0, 1, 1, 1], [0] * 4, [0, 0, 0, 1]],
    }


def test_a_stored_mask_stays_and_float_labels_get_the_value():
    samples = [
        {"input_ids": [1] * n, "attention_mask": [0] + [1] * (n - 1), "labels": [0.5] * n}
        for n in (3, 2)
    ]
    batch = listed(sp.Pad(value=7)(samples))
    assert batch["attention_mask"] == [[0, 1, 1], [0, 1, 0]] and batch["labels"][1][2] == 7


def test_only_packed_rows_get_no_mask():
    plain = [{"input_ids": [1] * n, "position_ids": list(range(n))} for n in (3, 1)]
    assert "attention_mask" in sp.Pad()(plain)
    assert "attention_mask" not in sp.Pad()([*plain, {**plain[0], "position_ids": [0, 1, 0]}])


def stored(samples, form, folder):
    if form == "list":
        return sp.from_iterable(samples)
    if form == "paged":
        arrays = [{**sample, "ids": np.array(sample["ids"], np.int64)} for sample in samples]
        sp.write_paged(arrays, folder, types={"ids": "ragged"})
    elif form == "jsonl":
        (folder / "a.jsonl").write_text("\n".join(map(json.dumps, samples)))
    else:
        table = pytest.importorskip("pyarrow").Table.from_pylist(samples)
        pytest.importorskip("pyarrow.parquet").write_table(table, folder / "a.parquet", 30)
    return sp.list_shards(folder).read()


@pytest.mark.parametrize("longest", [5, 150])
@pytest.mark.parametrize("form", ["list", "paged", "jsonl", "parquet"])
def test_every_format_gives_what_torch_does(form, longest, tmp_path):
    lists = [list(range(n, n + n * 7 % longest)) for n in range(100)]
    samples = [{"ids": ids, "n": n, "name": f"{n}"} for n, ids in enumerate(lists)]
    pipe, weights = stored(samples, form, tmp_path), torch.rand(300, 2)
    for order in (pipe, pipe.shuffle(100), pipe.filter(bool)):
        both = order.batch(16, collate=sp.Pad()), order.batch(16, collate=sp.Jagged())
        for padded, jagged in zip(*both, strict=True):
            rows = [torch.tensor(lists[n], dtype=torch.int64) for n in jagged["n"]]
            assert padded["name"] == jagged["name"] == [f"{n}" for n in padded["n"].tolist()]
            torch.testing.assert_close(padded["ids"], pad_sequence(rows, batch_first=True))
            assert padded["ids_length"].tolist() == list(map(len, rows))
            bags = torch.nn.functional.embedding_bag(
                jagged["ids"], weights, jagged["ids_offsets"], mode="sum", include_last_offset=True
            )
            torch.testing.assert_close(bags, torch.stack([weights[row].sum(0) for row in rows]))
            jagged["ids"].zero_(), padded["ids"].zero_()  # they are the caller's own
    assert [list(sample["ids"]) for sample in pipe] == lists


@pytest.mark.parametrize("form", ["list", "jsonl", "parquet"])
def test_a_null_is_an_empty_sequence(form, tmp_path):
    samples = [{"ids": ids, "w": [0.5] * len(ids or ())} for ids in ([1, 2], None, [3])]
    batch = stored(samples, form, tmp_path).batch(3, collate=sp.Jagged()).peek()
    assert listed(batch) == {
        "ids": [1, 2, 3],
        "ids_offsets": [0, 2, 2, 3],
        "w": [0.5] * 3,
        "w_offsets": [0, 2, 2, 3],
    }


def test_only_ragged_or_named_fields_are_joined(tmp_path):
    samples = [{"dense": np.ones(4), "boxes": np.ones((n, 4))} for n in (2, 1)]
    sp.write_paged(samples, tmp_path, types={"boxes": "ragged"})
    for pipe in (
        sp.list_shards(tmp_path).read().batch(2, collate=sp.Jagged()),
        sp.from_iterable(samples).batch(2, collate=sp.Jagged("boxes")),
    ):
        shapes = {name: values.shape for name, values in pipe.peek().items()}
        assert shapes == {"dense": (2, 4), "boxes": (3, 4), "boxes_offsets": (3,)}
    assert [part.tolist() for part in sp.Jagged()([[1], [2, 3]])] == [[1, 2, 3], [0, 1, 3]]
    with pytest.raises(sp.UsageError, match="'box'"):
        sp.Jagged("box")(samples)
    with pytest.raises(sp.DataError, match="list of numbers"):
        sp.Jagged("text")([{"text": "a"}])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("longest", [1, 5, 150])
@pytest.mark.parametrize("form", ["paged", "parquet", "arrow"])
def test_stored_columns_are_padded_as_their_samples_are(form, longest, side, tmp_path):
    pa = pytest.importorskip("pyarrow")
    rows = [np.arange(n * 7 % longest) + n for n in range(100)]
    dtypes = {"input_ids": "i4", "labels": "u2", "weights": "f2", "left_alone": "i8"}
    columns = {name: [row.astype(dtype) for row in rows] for name, dtype in dtypes.items()}
    if form == "paged":
        sp.write_paged(columns, tmp_path, types=dict.fromkeys(columns, "ragged"))
    elif form == "parquet":
        pytest.importorskip("pyarrow.parquet").write_table(
            pa.table(columns), tmp_path / "a.parquet", 30
        )
    else:
        with pa.ipc.new_file(tmp_path / "a.arrow", (table := pa.table(columns)).schema) as writer:
            writer.write_table(table, 30)
    pad = sp.Pad(["input_ids", "labels", "weights"], value=7, multiple=4, side=side)
    pipe = sp.list_shards(tmp_path).read().shuffle(100)
    for ours, plain in zip(
        pipe.batch(16, collate=pad), pipe.map(dict).batch(16, collate=pad), strict=True
    ):
        torch.testing.assert_close(ours, plain)
