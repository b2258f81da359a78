"""Reading paged datasets."""

import json
import os
import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import xxhash
from support.internals import dataset_of
from support.paged import MANIFEST, flip, opened, plain, read, samples, shard_paths, take
from support.sealed import seal
from support.servers import file_server

import shardpipes as sp
from shardpipes import DataError
from shardpipes.extend import Column
from shardpipes.writing import write_paged

GOLDEN = Path(__file__).parents[1] / "golden" / "paged-v1"
ITEMS = samples(600)


def golden_samples():
    return [
        {
            "label": i // 8,
            "pixels": np.full((2, 3), i, np.uint8),
            "tokens": np.arange(i % 3, dtype=np.int16),
            "text": "ü" * i,
            "meta": {"i": i, "none": None},
            **({"extra": bytes([i])} if i % 2 else {}),
        }
        for i in range(16)
    ]


@pytest.fixture
def folder(tmp_path):
    assert write_paged(ITEMS, tmp_path / "data", shard_bytes=160_000).shards == 3
    return tmp_path / "data"


def test_the_golden_dataset_is_read_and_written(tmp_path):
    assert plain(read(GOLDEN)) == plain(golden_samples())
    write_paged(golden_samples(), tmp_path, types={"extra": "bytes?"})
    assert shard_paths(tmp_path)[0].read_bytes() == shard_paths(GOLDEN)[0].read_bytes()


def test_a_reader_written_from_the_specification():
    manifest = (GOLDEN / MANIFEST).read_bytes()
    content = json.loads(manifest)
    assert content["checksum"] == xxhash.xxh3_64_hexdigest(manifest.split(b"\n", 1)[1])
    (entry,) = content["shards"]
    data = (GOLDEN / entry["name"]).read_bytes()
    size, digest, magic = struct.unpack("<QQ8s", data[-24:])
    assert data[:12] == magic + b"\1\0\0\0" == b"\x89PAGES\r\n\1\0\0\0"
    assert xxhash.xxh3_64_intdigest(data[-24 - size : -24]) == digest == int(entry["digest"], 16)
    body, table = data[: entry["body"]], data[entry["body"] : -24 - size]
    step = content["page"]
    sums = [xxhash.xxh3_64_intdigest(body[at : at + step]) for at in range(0, len(body), step)]
    assert np.frombuffer(table, "<u8").tolist() == sums
    regions = {f["name"]: r for f, r in zip(content["fields"], entry["regions"], strict=True)}
    assert all(offset % 4096 == 0 for region in regions.values() for offset in region[::2])

    def value(name, row):
        start, stop = struct.unpack_from("<QQ", data, regions[name][2] + 8 * row)
        return None if stop >> 63 else data[regions[name][0] :][start % 2**63 : stop]

    assert data[regions["pixels"][0] + 5 * 6 :][:6] == b"\5" * 6
    assert value("tokens", 5) == struct.pack("<QQhh", 1, 2, 0, 1)
    assert (value("text", 2), value("extra", 4), value("extra", 5)) == ("üü".encode(), None, b"\5")
    assert struct.unpack_from("<QQ", data, regions["label"][4]) == (0, 8)


def test_any_order_with_repeats_and_after_pickling(folder):
    ids = np.random.default_rng(0).integers(0, 600, 1000)
    dataset = opened(folder)
    for each in (dataset, pickle.loads(pickle.dumps(dataset))):
        lazy = take(each, ids)
        lazy.prefetch()
        assert plain(list(lazy)) == plain([ITEMS[i] for i in ids])
        assert lazy.slice(5, 9).stack()["label"].tolist() == (ids[5:9] // 20).tolist()
    take(dataset, []).prefetch()
    assert list(take(dataset, [])) == []


def test_subsets_lone_shards_and_several_datasets(folder, tmp_path):
    first, second, _ = shard_paths(folder)
    a, b = (len(opened(path)) for path in (first, second))
    assert plain(read([second, first])) == plain(ITEMS[a : a + b] + ITEMS[:a])
    shutil.copy(second, tmp_path / "any name.pages")
    assert plain(read([folder, tmp_path / "any name.pages"])) == plain(ITEMS + ITEMS[a : a + b])
    with pytest.raises(DataError, match="differ in their fields"):
        opened([folder, GOLDEN])
    shutil.copy(second, folder / "stray.pages")
    with pytest.raises(DataError, match=r"stray\.pages is not in the manifest"):
        opened(folder / "*.pages")


def test_identity_follows_the_content(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "copy")
    (tmp_path / "copy" / MANIFEST).unlink()
    assert opened(tmp_path / "copy").identity == opened(folder).identity
    other = [item | {"label": -1} if n == 301 else item for n, item in enumerate(ITEMS)]
    write_paged(other, tmp_path / "other", shard_bytes=160_000)
    assert opened(tmp_path / "other").identity != opened(folder).identity


def test_only_what_is_asked_for_is_touched(folder):
    first, *others = shard_paths(folder)
    for path in others:
        path.write_bytes(bytes(path.stat().st_size))
    flip(first, 5000)
    dataset = opened(folder)
    assert list(take(dataset.only(["label", "name"]), [0])) == [{"label": 0, "name": "clip 0"}]
    with pytest.raises(DataError, match=rf"{first.name}: page 0"):
        list(take(dataset, [1]))


@pytest.mark.parametrize("harm", ["flip", "cut", "swap", "delete"])
def test_harm_between_epochs_is_an_error(folder, harm):
    dataset = opened(folder)
    list(take(dataset, range(600)))
    path, other, _ = shard_paths(folder)
    before = path.stat()
    if harm == "delete":
        path.unlink()
    else:
        while path.stat().st_ctime_ns == before.st_ctime_ns:  # clocks of file systems are coarse
            os.utime(path)
        if harm == "flip":
            flip(path, 50_000)
        elif harm == "cut":
            os.truncate(path, 4096)
        else:
            path.write_bytes(other.read_bytes().rjust(before.st_size)[-before.st_size :])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DataError, match=path.name):
        list(take(dataset, range(600)))


def test_shards_of_equal_size_cannot_trade_places(tmp_path):
    write_paged({"x": np.arange(2000)}, tmp_path, shard_bytes=8000)
    first, second = shard_paths(tmp_path)
    shutil.copy(second, first)
    with pytest.raises(DataError, match=rf"{first.name} is not the shard"):
        read(tmp_path)


def test_damage_inside_a_sample_of_many_pages(tmp_path):
    write_paged({"x": np.ones((3, 1_200_000), np.uint8)}, tmp_path)
    flip(shard_paths(tmp_path)[0], 1_800_000)
    dataset = opened(tmp_path)
    assert take(dataset, [2, 0]).stack()["x"].all()
    for ids in ([1], [0, 1, 2]):
        with pytest.raises(DataError, match="does not match its checksum"):
            take(dataset, ids).stack()


def edit_manifest(folder, change):
    content = json.loads((folder / MANIFEST).read_bytes())
    del content["checksum"]
    change(content)
    (folder / MANIFEST).write_bytes(seal("manifest", content))


@pytest.mark.parametrize("name", ["../x.pages", "/x.pages", "a\\x.pages", ".x.pages", "x.txt", ""])
def test_names_stay_inside_the_folder(folder, name):
    edit_manifest(folder, lambda content: content["shards"][0].update(name=name))
    with pytest.raises(DataError, match="is not the name of a shard"):
        opened(folder)


def test_a_newer_version_is_refused(folder):
    edit_manifest(folder, lambda content: content.update(version=2))
    with pytest.raises(DataError, match=r"version 2.*Upgrade"):
        opened(folder)


@pytest.mark.parametrize("longest", [1, 4, 40, 900])
def test_changes_equal_those_of_a_scan(tmp_path, longest):
    rng = np.random.default_rng(longest)
    episode = np.repeat(rng.integers(0, 3, 3000), rng.integers(1, longest + 1, 3000))[:3000]
    items = [{"id": int(e), "name": "x" * e, "odd": bool(e % 2)} for e in episode]
    write_paged(items, tmp_path, shard_bytes=20_000, workers=longest % 3)
    for column in opened(tmp_path).columns.values():
        for count in (3000, 1234):
            assert column.changes(count).tolist() == Column.changes(column, count).tolist()


def test_padding_and_index_are_small_beside_photos(tmp_path):
    items = [{"image": bytes(50_000 + 7 * i), "label": i} for i in range(100)]
    assert write_paged(items, tmp_path).size < 1.005 * sum(len(item["image"]) for item in items)


def test_over_http_little_more_is_fetched_than_is_read(tmp_path):
    items = [{"blob": bytes([i % 256]) * 20_000, "label": i} for i in range(600)]
    write_paged(items, tmp_path / "data", shard_bytes=4_000_000)
    ids = [*range(20, 70), *range(420, 470)]
    with file_server(tmp_path) as server:
        storage = {"cache_dir": tmp_path / "cache"}
        lazy = take(dataset_of(sp.list_shards(f"{server.url}/data", **storage).read_paged()), ids)
        assert list(lazy) == [items[i] for i in ids]
        assert server.fetched(".pages") < 1.15 * 20_000 * len(ids)
