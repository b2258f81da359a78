"""What write_paged accepts, and what comes back."""

import collections
import io
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from PIL import Image
from support.paged import contents, opened, plain, read, samples, take
from support.peer_writers import beton_sample, make_beton

from shardpipes import DataError, FullImage, UsageError, from_iterable, list_shards, open_dataset
from shardpipes.writing import info, write_paged

CODES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
DTYPES = {dtype.name: dtype for dtype in map(np.dtype, [ml_dtypes.bfloat16, *CODES])}


def descriptions(folder):
    return {field["name"]: field["description"] for field in info(folder)["fields"]}


def test_every_type_comes_back(tmp_path):
    items = [
        {
            "int": (-1) ** i * (2**63 - 1 - i),
            "float": i / 3,
            "bool": i % 2 == 0,
            "str": "é\0\udc80" * i,
            "bytes": bytes(range(i)),
            "json": [None, {"a": [i, 0.5, "ü", True]}][i % 2],
            "fixed": np.full((2, 3), i, np.float16),
            "ragged": np.ones((i % 3, 2), np.int16),
            "huge": np.arange(20_000 * (i % 2)),
        }
        for i in range(40)
    ]
    written = write_paged(items, tmp_path, shard_bytes=500_000)
    assert (written.finished, written.samples, written.shards) == (True, 40, 7)
    back = read(tmp_path)
    assert plain(back) == plain(items)
    assert back[1]["fixed"].flags.writeable and back[1]["ragged"].flags.writeable


def test_every_dtype_comes_back(tmp_path):
    items = [
        {name: (np.arange(4) + i).astype(dtype) for name, dtype in DTYPES.items()} for i in range(3)
    ]
    write_paged(items, tmp_path)
    assert plain(read(tmp_path)) == plain(items)


def test_tensors_and_odd_arrays(tmp_path):
    item = {
        "bf": torch.tensor([1.5, -2], dtype=torch.bfloat16),
        "grad": torch.ones(2, requires_grad=True),
        "big": np.array([1, 2], ">i4"),
        "strided": np.arange(6).reshape(2, 3).T,
        "scalar": np.float32(0.5),
    }
    write_paged([item] * 2, tmp_path)
    back = read(tmp_path)[0]
    assert torch.equal(back["bf"], item["bf"]) and back["big"].tolist() == [1, 2]
    assert back["strided"].tolist() == item["strided"].tolist() and back["scalar"] == 0.5
    batch = take(opened(tmp_path), [0, 1]).stack()
    assert torch.equal(batch["bf"], item["bf"].expand(2, 2))
    assert batch["scalar"].dtype == torch.float32


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "1", "CMYK", "F", "I;16"])
def test_pil_images_are_lossless(tmp_path, mode):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 7, 3), np.uint8)
    image = Image.fromarray(pixels).convert("L" if mode == "I;16" else "RGB").convert(mode)
    write_paged([{"image": image, "other": b"text"}], tmp_path)
    back = Image.open(io.BytesIO(read(tmp_path)[0]["image"]))
    assert (back.mode, back.tobytes()) == (mode, image.tobytes())
    assert [column.spec.kind for column in opened(tmp_path).columns.values()] == ["image", ""]


def test_every_kind_of_input_gives_the_same_bytes(tmp_path):
    x, y = np.random.default_rng(0).random((700, 5), np.float32), np.arange(700) // 100
    np.save(tmp_path / "x.npy", x)
    Pair = collections.namedtuple("Pair", "x y")

    def refilling():
        item = {"x": np.empty(5, np.float32)}
        for item["x"][:], item["y"] in zip(x, y, strict=True):
            yield item

    tensors = torch.from_numpy(x), torch.from_numpy(y)
    inputs = [
        ({"x": x, "y": y}, None),
        ({"x": np.load(tmp_path / "x.npy", mmap_mode="r"), "y": y.tolist()}, None),
        (dict(zip("xy", tensors, strict=True)), None),
        (torch.utils.data.TensorDataset(*tensors), ("x", "y")),
        (zip(x, y.tolist(), strict=True), ("x", "y")),
        (list(map(Pair, x, y)), None),
        (refilling(), None),
    ]
    results = []
    for number, (source, fields) in enumerate(inputs):
        write_paged(source, tmp_path / str(number), fields=fields, shard_bytes=8000)
        shards = sorted((tmp_path / str(number)).glob("*.pages"))
        results.append([path.read_bytes() for path in shards])
    assert len(results[0]) == 3 and all(result == results[0] for result in results)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": "cat"}, "field 'label' holds int64, which does not fit str 'cat'"),
        ({"label": 0.5}, "types={'label': 'float'}"),
        ({"label": True}, "field 'label'"),
        ({"label": 2**63}, "field 'label'"),
        ({"label": None}, "types={'label': 'int64?'}"),
        ({"row": np.zeros((10, 31), np.uint8)}, "types={'row': 'ragged'}"),
        ({"row": np.zeros((10, 30), np.int8)}, "field 'row' holds uint8"),
        ({"blob": "text"}, "field 'blob'"),
        ({"extra": 1}, "unknown field 'extra'"),
        ({"name": ...}, "lacks the field 'name'"),
    ],
)
def test_a_value_of_another_type_names_its_index_and_field(tmp_path, workers, change, message):
    items = samples(200)
    items[102] = {name: v for name, v in (items[102] | change).items() if v is not ...}
    with pytest.raises(DataError, match=r"^sample 102: ") as caught:
        write_paged(items, tmp_path, workers=workers)
    assert message in str(caught.value)
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.parametrize(
    "value",
    [object(), {"a": object()}, np.ma.masked_all(2), {2}],
)
def test_values_that_cannot_be_stored(tmp_path, value):
    with pytest.raises(DataError, match="sample 0: field 'x'"):
        write_paged([{"x": value}], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_json_that_contains_itself(tmp_path):
    loop = []
    loop.append(loop)
    with pytest.raises(DataError, match="sample 0"):
        write_paged([{"x": loop}], tmp_path)


def test_declared_types(tmp_path):
    items = [{"a": np.zeros(2), "b": 1, "c": "x", "d": [1, 2], "e": []} for _ in range(300)]
    items[0]["e"] = [3]
    items[102] = {"a": np.ones(3), "b": 0.5, "c": None, "d": [3, 4], "e": [], "f": b"", "g": 7}
    words = ["ragged", "float", "json", "array", "ragged", "bytes?", "uint8?"]
    types = dict(zip("abcdefg", words, strict=True))
    write_paged(items, tmp_path, types=types)
    assert list(descriptions(tmp_path).values()) == [
        *("ragged float64", "float64", "json", "int64 (2,)", "ragged int64"),
        *("bytes", "ragged uint8"),
    ]
    before, odd = read(tmp_path)[101:103]
    assert list(before) == list("abcde")
    assert plain(odd) == plain(items[102] | {"d": np.array([3, 4]), "e": np.array([], int)})


def test_arrays_of_mixed_dtypes(tmp_path):
    items = [{"x": np.ones((n % 3, 2), dtype)} for n, dtype in enumerate(DTYPES.values())]
    write_paged(items, tmp_path / "declared", types={"x": "mixed"})
    write_paged(from_iterable(items), tmp_path / "pipe")
    assert plain(read(tmp_path / "declared")) == plain(read(tmp_path / "pipe")) == plain(items)


def test_ints_among_floats_are_floats(tmp_path):
    write_paged([{"x": 0}, {"x": 0.5}, {"x": 1}], tmp_path)
    assert plain(read(tmp_path)) == plain([{"x": 0.0}, {"x": 0.5}, {"x": 1.0}])


def test_lists_of_numbers_stay_exact(tmp_path):
    big, lists = 2**53 + 1, [{"x": [1, 2, 3][: 1 + n % 3]} for n in range(200)]
    for rounded in ([[big, 0.5]], [[[big], [0.5]]], [[big], [0.5]], [[2**63 + 1, -1]]):
        with pytest.raises(DataError, match=r"field 'x'.*'json'"):
            write_paged({"x": rounded}, tmp_path, types={"x": "ragged"})
    lists[102] = {"x": [1, 0.5]}
    with pytest.raises(DataError, match=r"sample 102.*'ragged float'"):
        write_paged(lists, tmp_path, types={"x": "ragged"})
    write_paged(lists, tmp_path, types={"x": "ragged float"}, overwrite=True)
    assert plain(read(tmp_path)) == plain([{"x": np.array(s["x"], float)} for s in lists])


@pytest.mark.parametrize(
    ("value", "word"),
    [(b"a", "bytes"), (b"a", "image"), ("a", "str"), (3, "int"), (np.ones(2), "ragged")],
)
def test_none_in_an_optional_field_is_absent(tmp_path, value, word):
    write_paged({"x": [None, value, None], "n": range(3)}, tmp_path, types={"x": word + "?"})
    assert plain(read(tmp_path)) == plain([{"n": 0}, {"x": value, "n": 1}, {"n": 2}])


def test_none_among_plain_values_is_json_wherever_it_stands(tmp_path):
    items = [{"a": None, "b": "x", "c": 1}, {"a": "x", "b": None, "c": None}]
    write_paged(items, tmp_path / "plain")
    assert read(tmp_path / "plain") == items
    for values in ([b"a", None], [None, b"a"]):
        with pytest.raises(DataError, match=r"types=\{'x': 'bytes\?'\}"):
            write_paged({"x": values}, tmp_path / "bytes")


def test_encode_applies_to_arrays_too(tmp_path):
    write_paged({"x": np.arange(5), "y": np.arange(5)}, tmp_path, encode={"x": str}, workers=1)
    assert read(tmp_path) == [{"x": str(i), "y": i} for i in range(5)]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([], {}, "no samples"),
        (iter([]), {}, "no samples"),
        ("photos", {}, "not the path"),
        (3, {}, "takes a pipe"),
        ([(1, 2)], {}, "fields="),
        ([{}], {}, "1 to 4096 fields"),
        ([{1: 2}], {}, "named by strings"),
        ({"x": 1}, {}, "put it in a list"),
        ({"x": [1], "y": [1, 2]}, {}, "one value a sample"),
        ([(1, 2)], {"fields": ("x", "x")}, "different name"),
        ([{"x": 1}], {"encode": {"y": str}}, "encode names 'y'"),
        ([{"x": 1}], {"encode": str}, "encode maps"),
        ([{"x": 1}], {"types": {"y": "int"}}, "types names 'y'"),
        ([{"x": 1}], {"types": {"x": "number"}}, "Choose from"),
        ([{"x": 1}], {"workers": -1}, "at least 0"),
        ([{"x": 1}], {"part": (2, 2)}, "no part 2"),
        ([{"x": 1}], {"append": True, "overwrite": True}, "pass one"),
    ],
)
def test_wrong_arguments_write_nothing(tmp_path, source, options, message):
    with pytest.raises(UsageError, match=message):
        write_paged(source, tmp_path, **options)
    assert not contents(tmp_path)


def test_progress_shows_only_on_a_terminal(tmp_path, monkeypatch):
    for terminal in (False, True):
        stream = io.StringIO()
        stream.isatty = lambda terminal=terminal: terminal
        monkeypatch.setattr(sys, "stderr", stream)
        write_paged(samples(100), tmp_path / str(terminal))
        assert "100%" in stream.getvalue() if terminal else not stream.getvalue()


def test_a_rare_file_among_raw_images_names_the_type_to_declare(tmp_path):
    pixels, out = beton_sample(4)["image"], tmp_path / "out"
    # In a beton, odd numbers are files and even ones raw pixels.
    beton = make_beton(tmp_path / "a.beton", [1 if n == 1501 else 4 for n in range(3000)])
    source = list_shards(beton).read_beton(["image"])
    with pytest.raises(DataError, match=r"sample 1501.*\{'image': 'image'\}"):
        write_paged(source, out)
    write_paged(source, out, types={"image": "image"}, overwrite=True)
    stored = open_dataset(out)
    assert stored[1501]["image"] == beton_sample(1)["image"]
    assert np.array_equal(FullImage()(stored[0]["image"]).permute(1, 2, 0), pixels)
