import gzip
import io
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image
from support.internals import set_limits
from support.peer_answers import FILES
from support.reading import shards_of

import shardpipes as sp
from shardpipes import DataError, UsageError, write_tar


def read(folder):
    return list(shards_of(*sorted(folder.glob("*.tar"))).read_tar())


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def counted(count):
    return ({"cls": n} for n in range(count))


def test_a_copy_has_the_same_samples_and_its_indexes(tmp_path, monkeypatch):
    samples = read(FILES / "wds_plain")
    assert write_tar(iter(samples), tmp_path, shard_bytes=60_000) == 25
    set_limits(monkeypatch, tar_scan_budget=0)
    assert len(shards_of(*tmp_path.glob("*.tar")).read_tar()) == 25
    assert read(tmp_path) == samples
    assert len(files(tmp_path)) == 6


def test_webdataset_decodes_plain_fields_by_their_new_extensions(tmp_path):
    png = io.BytesIO()
    Image.new("RGB", (3, 2), "red").save(png, "png")
    pixels = torch.arange(18, dtype=torch.uint8).reshape(3, 2, 3)
    plain = {"label": 7, "id": "é", "score": 0.5, "ok": True, "meta": {"a": [1]}}
    others = {"image": png.getvalue(), "x": np.eye(2), "t": torch.ones(2), "seg.png": pixels}
    write_tar([plain | others | {"blob": b"\0", "gone": None, "__url__": "old"}], tmp_path)
    dataset = webdataset.WebDataset(str(tmp_path / "shard-000000.tar"), shardshuffle=False)
    (sample,) = dataset.decode("rgb8")
    expected = {
        "label.cls": 7,
        "id.txt": "é",
        "score.json": 0.5,
        "ok.json": True,
        "meta.json": {"a": [1]},
        "image.png": np.full((2, 3, 3), [255, 0, 0]),
        "x.npy": np.eye(2),
        "t.npy": np.ones(2),
        "seg.png": pixels.permute(1, 2, 0).numpy(),
        "blob": b"\0",
    }
    assert sample["__key__"] == "000000000"
    np.testing.assert_equal({k: v for k, v in sample.items() if k[:2] != "__"}, expected)


def test_the_bytes_do_not_depend_on_the_clock(tmp_path, monkeypatch):
    samples = [{"txt.gz": "text", "npz": {"a": np.ones(2)}}]
    write_tar(samples, tmp_path / "a")
    monkeypatch.setattr(time, "time", lambda: 2e9)
    write_tar(samples, tmp_path / "b")
    assert files(tmp_path / "a") == files(tmp_path / "b")
    assert gzip.decompress(read(tmp_path / "a")[0]["txt.gz"]) == b"text"


def test_a_failure_leaves_only_whole_shards(tmp_path):
    with pytest.raises(DataError, match="sample 3, field 'x'"):
        write_tar([*counted(3), {"x": object()}], tmp_path, shard_bytes=2048)
    assert sorted(files(tmp_path)) == ["shard-000000.tar", "shard-000000.tar.sp.idx"]
    assert len(read(tmp_path)) == 2


def test_overwriting_is_asked_for_and_spares_other_files(tmp_path):
    write_tar(counted(5), tmp_path, shard_bytes=1)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="overwrite=True"):
        write_tar(counted(2), tmp_path)
    write_tar(counted(2), tmp_path, overwrite=True)
    assert len(read(tmp_path)) == 2
    assert (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize(
    "samples",
    [
        [{"__key__": "a.b", "txt": ""}],
        [{"__key__": "../a", "txt": ""}],
        [{"__key__": "a", "txt": ""}, {"__key__": "a", "cls": 1}],
        [{"a/b": b""}],
        [{"TXT": "", "txt": ""}],
        [{}],
        [(1, 2)],
        [],
    ],
)
def test_what_would_not_read_back_is_refused(samples, tmp_path):
    with pytest.raises((DataError, UsageError)):
        write_tar(samples, tmp_path)
    assert not files(tmp_path)


def column(folder):
    batch = sp.list_shards(folder).read_tar().decode().batch(100).peek()
    del batch["__key__"], batch["txt"]
    ((name, values),) = batch.items()
    return name, values


@pytest.mark.parametrize("field", ["x", "x.gz"])
@pytest.mark.parametrize(
    "values",
    [
        [1, 0.5, 0],
        [0.5, 1],
        [1, True],
        [None, 1, None, 2.5],
        ["1", 1, "é"],
        [1, "1", [2], {"a": 1}],
    ],
)
def test_mixed_values_come_back_as_one_field(values, field, tmp_path):
    write_tar([{"txt": "", field: value} for value in values], tmp_path)
    name = field.replace("x", "x.json")
    assert column(tmp_path)[0] == name
    found = [sample.get(name) for sample in sp.list_shards(tmp_path).read_tar().decode()]
    assert repr(found) == repr(values)


def test_arrays_and_images_of_either_form_stay_in_their_field(tmp_path):
    jpeg, image = io.BytesIO(), Image.new("RGB", (3, 2), "red")
    image.save(jpeg, "jpeg")
    cases = {"x.npy": [np.ones(2), [2.0, 3.0]], "x.jpg": [jpeg.getvalue(), image]}
    for name, values in cases.items():
        write_tar([{"txt": "", "x": value} for value in values], tmp_path / name)
        assert column(tmp_path / name)[0] == name
    assert column(tmp_path / "x.npy")[1].tolist() == [[1, 1], [2, 3]]
    assert column(tmp_path / "x.jpg")[1][1][:, 0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize(
    ("values", "fix"),
    [([1, 2, 3, 0.5], "'x.json'"), ([b"a", "a"], "one type"), ([np.ones(1), "a"], "one type")],
)
def test_a_value_that_would_split_its_field_is_refused(values, fix, tmp_path):
    with pytest.raises(DataError, match=f"sample {len(values) - 1}, field 'x'.*{fix}"):
        write_tar([{"x": value} for value in values], tmp_path, shard_bytes=2048)


def test_a_gz_field_has_one_type_by_every_route(tmp_path):
    values = {"json.gz": {"k": [1]}, "txt.gz": "text", "npy.gz": np.arange(3)}
    write_tar([values, values], tmp_path / "tar")
    shards = sp.list_shards(tmp_path / "tar")
    sp.write_paged(shards.read_tar(), tmp_path / "paged")
    old = Path(__file__).parents[1] / "golden" / "paged-v1-gz"
    paged = (sp.list_shards(folder).read_paged() for folder in (tmp_path / "paged", old))
    for pipe in (shards.read_tar(), shards.read_tar(index=False), *paged):
        np.testing.assert_equal(pipe.decode().peek(), {"__key__": "000000000", **values})
        batch = pipe.decode().batch(2).peek()
        assert batch["json.gz"] == {"k": [[1], [1]]} and batch["npy.gz"].shape == (2, 3)
