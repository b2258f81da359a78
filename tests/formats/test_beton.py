import pickle
import struct

import numpy as np
import pytest
import torch
from support.internals import kinds, set_limits
from support.peer_answers import answers, check, sha256, unpack_beton
from support.peer_writers import beton_sample, make_beton
from support.reading import batch_of, identity, shards_of, take

from shardpipes import DataError


def opened(*paths):
    return shards_of(*paths).read_beton()


def patch(path, offset, data):
    whole = bytearray(path.read_bytes())
    whole[offset : offset + len(data)] = data
    path.write_bytes(whole)


@pytest.mark.parametrize("name", ["beton_raw", "beton_mixed", "beton_arrays"])
def test_values_are_those_that_ffcv_reads(name, tmp_path):
    dataset = pickle.loads(pickle.dumps(opened(unpack_beton(name, tmp_path))))
    expected = answers(name)
    assert len(dataset) == len(expected)
    ids = np.random.default_rng(0).permutation(np.arange(2 * len(dataset)) // 2)
    for number, sample in zip(ids, take(dataset, ids), strict=True):
        assert sample.keys() == expected[number].keys()
        for field, answer in expected[number].items():
            if answer.get("stored") == "jpg":
                assert sha256(sample[field]) == answer["jpeg_sha256"]
            else:
                check(sample[field], answer)


def test_fixed_sizes_batch_as_tensors(tmp_path):
    dataset = opened(unpack_beton("beton_raw", tmp_path))
    batch = batch_of(dataset, [7, 299, 0])
    assert kinds(dataset)["image"] == "image"
    assert (batch["image"].shape, batch["image"].dtype) == ((3, 72, 96, 3), torch.uint8)
    assert (batch["label"].dtype, batch["score"].dtype) == (torch.int64, torch.float64)
    check(batch["image"][1].numpy(), answers("beton_raw")[299]["image"])


@pytest.mark.parametrize("scan_bytes", [24 * 7, 1 << 20])
def test_jpeg_lengths_are_found_among_many_writers_and_files(scan_bytes, tmp_path, monkeypatch):
    set_limits(monkeypatch, table_scan_bytes=scan_bytes)
    parts = [range(300), range(0), range(300, 301), range(301, 500)]
    dataset = opened(*(make_beton(tmp_path / f"{n}.beton", part) for n, part in enumerate(parts)))
    ids = np.random.default_rng(0).permutation(500).tolist()
    np.testing.assert_equal(take(dataset, ids), [beton_sample(n) for n in ids])
    assert all(sample["image"].flags.writeable for sample in take(dataset, [0, 2]))
    assert take(dataset, []) == []


def test_workers_get_no_table(tmp_path):
    dataset = opened(make_beton(tmp_path / "a.beton", range(5000), page=1 << 16))
    list(dataset)
    assert len(pickle.dumps(dataset)) < 5000


def test_identity_follows_the_content(tmp_path):
    a, b = (opened(make_beton(tmp_path / name, range(9))) for name in ("a", "b"))
    assert identity(a) == identity(b) != identity(opened(make_beton(tmp_path / "c", range(1, 10))))


@pytest.mark.parametrize(
    ("offset", "data", "message"),
    [
        (0, b"\1", "not a beton file of version 2"),
        (2, b"\xff\xff", "cut short"),
        (8, struct.pack("<Q", 1 << 60), "do not fit"),
        (24, b"\xff", "'image' has the custom or unknown type 255"),
        (25, b"blob\0", "two of one name"),
        (24 + 4 * 1041 + 17, struct.pack("<Q", 1 << 50), "impossible shape"),
        (24 + 4 * 1041 + 17 + 264 + 7, b"|O8", "'array' has the dtype"),
        (24 + 5 * 1041, b"\2", "'image' of sample 0"),
        (24 + 5 * 1041 + 64 + 5, b"\1", "'image' of sample 1"),
        (24 + 5 * 1041 + 56, bytes(8), "'array' of sample 0"),
    ],
)
def test_damage_is_named(offset, data, message, tmp_path):
    path = make_beton(tmp_path / "a.beton", range(20))
    patch(path, offset, data)
    with pytest.raises(DataError, match=f"a.beton.*{message}"):
        list(opened(path))


@pytest.mark.parametrize("lost", [1, 24, 24 * 80, 5000])
def test_a_cut_file_is_refused_at_once(lost, tmp_path):
    path = make_beton(tmp_path / "a.beton", range(20))
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(DataError, match="cut short"):
        opened(path)


def test_files_must_have_the_same_fields(tmp_path):
    with pytest.raises(DataError, match=r"beton_raw\.beton has other fields"):
        opened(make_beton(tmp_path / "a.beton", range(3)), unpack_beton("beton_raw", tmp_path))
