import contextlib
import json
import struct

import numpy as np
import pytest
from support.peer_answers import FILES
from support.peer_writers import SCALE, cap_memory, make_mds, mutated, numbered_mds, replace
from support.reading import shards_of

from shardpipes import DataError, PipeError, open_dataset

pytestmark = pytest.mark.fuzz
memory_cap = pytest.fixture(cap_memory, autouse=True)

ODD = [None, -1, 0, 1, 1 << 31, 1 << 70, 0.5, True, "", "..", "\0", "\ud800", "gz", [], {}, [[]]]


def read(folder, errors=DataError):
    """The samples, or None if the dataset is refused."""
    with contextlib.suppress(errors):
        return list(shards_of(folder / "index.json", cache_dir=folder / "cache").read_mds())


def slots(node):
    """Every place in a JSON document, as a container and a key."""
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


@pytest.mark.parametrize("compression", [None, "gz"])
def test_index(compression, tmp_path):
    rng = np.random.default_rng(0)
    index = numbered_mds(tmp_path, [3, 2], compression=compression, hashes=["sha1"]) / "index.json"
    data, sound = index.read_bytes(), read(tmp_path)
    for _ in range(60 * SCALE):
        document = json.loads(data)
        places = list(slots(document))
        node, key = places[rng.integers(len(places))]
        node[key] = ODD[rng.integers(len(ODD))]
        replace(index, json.dumps(document).encode())
        assert read(tmp_path, PipeError) in (None, sound)
        replace(index, mutated(data, rng))
        assert read(tmp_path, PipeError) in (None, sound)


def test_shard(tmp_path):
    rng, source = np.random.default_rng(1), FILES / "mds_plain/data"
    document = json.loads((source / "index.json").read_text())
    document["shards"] = document["shards"][2:]
    (tmp_path / "index.json").write_text(json.dumps(document))
    data, count = (source / "shard.00002.mds").read_bytes(), document["shards"][0]["samples"]
    starts = np.frombuffer(data, "<u4", count, 4).tolist()
    places = [*range(4 * count + 8), *(start + n for start in starts for n in range(32))]
    for _ in range(100 * SCALE):
        replace(tmp_path / "shard.00002.mds", changed := mutated(data, rng, places))
        if len(changed) < len(data) or any(changed[at] != data[at] for at in places):
            assert read(tmp_path) is None


@pytest.mark.parametrize("codec", ["br", "bz2", "gz", "snappy", "zstd"])
def test_compressed_shard(codec, tmp_path):
    rng = np.random.default_rng(2)
    (path,) = numbered_mds(tmp_path, [20], compression=codec, hashes=["sha1"]).glob("shard.*")
    data, sound = path.read_bytes(), read(tmp_path)
    for _ in range(25 * SCALE):
        replace(path, mutated(data, rng))
        assert read(tmp_path) in (None, sound)


PIXELS = struct.pack("<3I", 2, 2, 1) + b"L" + bytes(4)


@pytest.mark.parametrize(
    ("encoding", "data"),
    [
        ("ndarray", b"\x11\x08\x02\x01" + bytes(4)),
        ("pil", PIXELS),
        ("pil", struct.pack("<3I", 1, 2, 3) + b"RGB" + bytes(6)),
        ("list[pil]", struct.pack("<4I", 0, 2, len(PIXELS), len(PIXELS)) + 2 * PIXELS),
        ("json", b'{"a": [1, "b"]}'),
        ("str_decimal", b"1.5e10"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_values(encoding, data, tmp_path):
    rng = np.random.default_rng(3)
    values = [data, *(mutated(mutated(data, rng) or data, rng) for _ in range(500 * SCALE))]
    dataset = open_dataset(make_mds(tmp_path, {"x": (encoding, None)}, [[(v,) for v in values]]))
    dataset[0]
    for index in range(1, len(values)):
        with contextlib.suppress(DataError):
            dataset[index]
