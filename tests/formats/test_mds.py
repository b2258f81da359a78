import decimal
import io
import json
import pickle
import shutil
import struct

import numpy as np
import pytest
import torch
from PIL import Image
from support.internals import dataset_of, kinds
from support.peer_answers import FILES, answers, check
from support.peer_writers import compress, make_mds, numbered_mds
from support.reading import batch_of, identity, shards_of, take

from shardpipes import DataError, UsageError

CODECS = ["br", "bz2", "gz", "snappy", "zstd:7"]


def opened(folder, *fields, cache=None, **options):
    shards = shards_of(folder / "index.json", cache_dir=cache or folder.parent / "cache")
    return shards.read_mds(fields or None, **options)


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index["shards"])
    (folder / "index.json").write_text(json.dumps(index))


def value_of(tmp_path, encoding, data, size=None, **options):
    folder = make_mds(tmp_path / "data", {"x": (encoding, size)}, [[(data,)]])
    return opened(folder, **options).peek()["x"]


def pil(image):
    return struct.pack("<3I", *image.size, len(image.mode)) + image.mode.encode() + image.tobytes()


def listed(*items):
    return struct.pack(f"<{len(items) + 1}I", len(items), *map(len, items)) + b"".join(items)


@pytest.mark.parametrize("name", ["mds_plain", "mds_zstd"])
def test_values_are_those_that_streaming_reads(name, tmp_path):
    folder = FILES / name / "data"
    before = sorted(folder.iterdir())
    dataset = pickle.loads(pickle.dumps(opened(folder, cache=tmp_path)))
    expected = answers(name)
    assert len(dataset) == len(expected)
    ids = np.random.default_rng(0).permutation(np.arange(2 * len(dataset)) // 2)
    for number, sample in zip(ids, take(dataset, ids), strict=True):
        assert sample.keys() == expected[number].keys()
        for field, value in sample.items():
            if field in ("jpg", "png"):
                value = np.asarray(Image.open(io.BytesIO(value)))
            elif isinstance(value, np.ndarray):
                assert value.flags.writeable
            check(value, expected[number][field])
    assert [field for field, kind in kinds(dataset).items() if kind] == ["jpg", "pil", "png"]
    assert sorted(folder.iterdir()) == before


def test_fixed_sizes_batch_as_tensors(tmp_path):
    batch = batch_of(opened(FILES / "mds_plain/data", cache=tmp_path), [39, 0, 20])
    assert batch["nd_fixed"].shape == (3, 2, 3)
    dtypes = [batch[name].dtype for name in ("id", "f16", "u8")]
    assert dtypes == [torch.int64, torch.float16, torch.uint8]
    assert isinstance(batch["nd_dyn"], list)


GREY, RGBA = Image.new("L", (3, 2), 7), Image.new("RGBA", (1, 2), (1, 2, 3, 4))


@pytest.mark.parametrize(
    ("encoding", "data", "expected"),
    [
        ("str_int", b"-" + b"9" * 30, -int("9" * 30)),
        ("str_float", b"1e-3", 0.001),
        ("str_decimal", b"0.10", decimal.Decimal("0.10")),
        ("jpeg:90", b"file", b"file"),
        ("jpeg_array", listed(b"a", b"bc"), [b"a", b"bc"]),
        ("list[png]", bytes(4) + listed(), []),
        ("list[jpeg]", bytes(4) + listed(b"abc"), [b"abc"]),
        ("list[pil]", bytes(4) + listed(pil(GREY), pil(RGBA)), [np.array(GREY), np.array(RGBA)]),
        ("pil", pil(Image.new("1", (9, 1), 1)), np.ones((1, 9), bool)),
        ("pil", pil(Image.new("CMYK", (1, 1), (255, 0, 0, 0))), np.array([[[0, 255, 255]]])),
        ("ndarray", b"\x09\x05\x2c\x01" + b"\xff" * 300, np.full(300, -1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_other_encodings(encoding, data, expected, tmp_path):
    value = value_of(tmp_path, encoding, data)
    assert type(value) is type(expected)
    np.testing.assert_equal(value, expected)


@pytest.mark.parametrize(
    ("encoding", "data"),
    [
        ("str", b"\xff"),
        ("json", b"[" * 100_000),
        ("str_decimal", b"ten"),
        ("str_int", b"9" * 100_000),
        ("pil", struct.pack("<3I", 1 << 20, 1 << 20, 1) + b"L."),
        ("pil", struct.pack("<3I", 1, 1, 1) + b"?."),
        ("ndarray", b"\x0a\x04\x01."),
        ("ndarray:uint8", b"\x07" + b"\xff" * 8),
        ("jpeg_array", b"\xff" * 12),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_names_its_shard_and_field(encoding, data, tmp_path):
    with pytest.raises(DataError, match=r"shard\.00000\.mds, field 'x'"):
        value_of(tmp_path, encoding, data)


def test_pickles_need_permission(tmp_path):
    with pytest.raises(UsageError, match=r"'x' holds pickles.*allow_pickle=True"):
        value_of(tmp_path, "pkl", pickle.dumps({1}))
    assert value_of(tmp_path, "pkl", pickle.dumps({1}), allow_pickle=True) == {1}


@pytest.mark.parametrize("encoding", ["uint4", "ndarray:object", "ndarray:int8:0", "pkl"])
def test_an_unreadable_column_is_refused_by_name_unless_left_out(encoding, tmp_path):
    columns = {"odd": (encoding, None), "text": ("str", None)}
    folder = make_mds(tmp_path / "data", columns, [[(b"??", b"fine")]])
    with pytest.raises((DataError, UsageError), match=f"'odd' .*({encoding}|pickles)"):
        opened(folder)
    assert list(opened(folder, "text")) == [{"text": "fine"}]


@pytest.mark.parametrize("codec", CODECS)
def test_compressed_shards(codec, tmp_path):
    folder = numbered_mds(tmp_path / "data", [5, 0, 9], compression=codec, hashes=["sha384"])
    dataset = opened(folder)
    assert dataset_of(dataset).block == 9
    assert list(dataset) == [{"id": n, "text": f"text {n}"} for n in range(14)]
    assert len(list(folder.iterdir())) == 4


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("fault", ["cut", "bomb"])
def test_a_shard_must_unpack_to_its_stated_size(codec, fault, tmp_path):
    folder = numbered_mds(tmp_path / "data", [50], compression=codec)
    (path,) = folder.glob("shard.*")
    bomb = compress(codec.partition(":")[0], bytes(4 << 20))
    path.write_bytes(bomb if fault == "bomb" else path.read_bytes()[:-20])
    edit_index(folder, lambda shards: shards[0]["zip_data"].update(bytes=path.stat().st_size))
    with pytest.raises(DataError, match=f"{path.name} cannot be decompressed"):
        list(opened(folder))


def test_a_compressed_shard_must_have_its_hash(tmp_path):
    folder = numbered_mds(tmp_path / "data", [5], compression="snappy", hashes=["sha1"])
    (path,) = folder.glob("shard.*")
    path.write_bytes(path.read_bytes().replace(b"text", b"next"))
    with pytest.raises(DataError, match="sha1 differs"):
        list(opened(folder))


def test_shards_that_streaming_has_unpacked_give_the_same_dataset(tmp_path):
    folder = numbered_mds(tmp_path / "data", [3, 4], compression="gz")
    packed = opened(folder)
    expected = list(packed)
    shutil.copy(numbered_mds(tmp_path / "plain", [3, 4]) / "shard.00001.mds", folder)
    with pytest.raises(UsageError, match="both compressed and plain"):
        shards_of(*sorted(folder.glob("shard.*"))).read_mds()
    (folder / "shard.00001.mds.gz").unlink()
    mixed = opened(folder)
    assert list(mixed) == expected
    assert identity(mixed) == identity(packed)
    assert dataset_of(mixed).block == dataset_of(packed).block


def test_a_merged_index_and_a_subset_of_shards(tmp_path):
    part = numbered_mds(tmp_path / "data/part/0", [2, 3])
    assert [s["id"] for s in list(shards_of(part / "shard.00001.mds").read_mds())] == [2, 3, 4]
    (part / "index.json").rename(tmp_path / "data/index.json")

    def prefix(shards):
        for shard in shards:
            shard["raw_data"]["basename"] = "part/0/" + shard["raw_data"]["basename"]

    edit_index(tmp_path / "data", prefix)
    assert [sample["id"] for sample in list(opened(tmp_path / "data"))] == [0, 1, 2, 3, 4]
    (tmp_path / "data/index.json").unlink()
    with pytest.raises(UsageError, match=r"listed by no index\.json"):
        shards_of(part / "shard.00001.mds").read_mds()


def test_only_the_shards_that_are_read_are_opened(tmp_path):
    folder = numbered_mds(tmp_path / "data", [2] * 5)
    dataset = opened(folder)
    for number in (0, 1, 3, 4):
        (folder / f"shard.{number:05d}.mds").unlink()
    assert batch_of(dataset, [5, 4])["id"].tolist() == [5, 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"samples": 2}, "does not hold the 2 samples"),
        ({"samples": 1 << 31}, "cannot fit"),
        ({"samples": -1}, "not a count"),
        ({"format": "csv"}, "Streaming's csv format"),
        ({"column_sizes": [4, None]}, "does not fit int"),
        ({"column_names": ["id", "id"]}, "distinct columns"),
        ({"raw_data": {"basename": "gone", "bytes": 99, "hashes": {}}}, "'gone', which is missing"),
        ({"raw_data": {"basename": "../secret", "bytes": 99, "hashes": {}}}, "inside its own"),
        ({"raw_data": {"basename": "shard.00000.mds", "bytes": 99, "hashes": {}}}, "says 99|cut"),
        ({"raw_data": {}}, "lacks 'basename'"),
    ],
)
def test_a_bad_index_is_named(change, message, tmp_path):
    folder = numbered_mds(tmp_path / "data", [3])
    (tmp_path / "secret").write_bytes(bytes(99))
    edit_index(folder, lambda shards: shards[0].update(change))
    with pytest.raises(DataError, match=message):
        list(opened(folder))


def test_refusals_before_anything_is_unpacked(tmp_path):
    folder = numbered_mds(tmp_path / "data", [3, 3], compression="gz")
    edit_index(folder, lambda shards: shards[1]["raw_data"].update(bytes=1 << 31))
    with pytest.raises(DataError, match="limit of 1000 times"):
        opened(folder)
    edit_index(folder, lambda shards: shards[1].update(compression="lz4"))
    with pytest.raises(DataError, match="unknown compression 'lz4'"):
        opened(folder)
    edit_index(folder, lambda shards: shards[1].update(column_names=["a", "b"], compression="gz"))
    edit_index(folder, lambda shards: shards[1]["raw_data"].update(bytes=100))
    with pytest.raises(DataError, match="other columns"):
        opened(folder)


@pytest.mark.parametrize("offset", [4, 8, 22])
def test_offsets_and_lengths_must_add_up(offset, tmp_path):
    path = numbered_mds(tmp_path / "data", [3]) / "shard.00000.mds"
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
    with pytest.raises(DataError, match=r"shard\.00000\.mds, sample 0: .* do not add up"):
        list(opened(path.parent))
