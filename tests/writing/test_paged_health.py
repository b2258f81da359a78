"""info, verify and repair."""

import json
import os
import shutil

import numpy as np
import pytest
from support.paged import MANIFEST, contents, flip, opened, plain, read, samples, shard_paths, take

from shardpipes import DataError, UsageError
from shardpipes.writing import info, repair, verify, write_paged

ITEMS = samples(600)


@pytest.fixture
def folder(tmp_path):
    assert write_paged(ITEMS, tmp_path / "data", shard_bytes=160_000).shards == 3
    return tmp_path / "data"


def lost(report):
    assert json.loads(json.dumps(report)) == report
    return {
        i for problem in report["problems"] for ends in problem["samples"] for i in range(*ends)
    }


def unreadable(dataset, index):
    try:
        list(take(dataset, [index]))
    except DataError:
        return True
    return False


def test_a_sound_dataset(folder):
    facts = json.loads(json.dumps(info(folder)))
    assert (facts["finished"], facts["samples"], facts["shards"]) == (True, 600, 3)
    assert facts["bytes"] == sum(path.stat().st_size for path in shard_paths(folder))
    assert (
        facts["fields"][0].items() >= {"name": "row", "shape": [10, 30], "bytes": 180_000}.items()
    )
    assert verify(folder) == {"ok": True, "shards": 3, "samples": 600, "lost": 0, "problems": []}
    assert verify(shard_paths(folder)[1])["ok"]
    before = contents(folder)
    assert not repair(folder)["rebuilt"] and contents(folder) == before


def test_a_folder_of_something_else(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(UsageError, match="not a paged dataset"):
        info(tmp_path)


@pytest.mark.parametrize("page", range(6))
def test_verify_names_the_samples_that_a_reader_refuses(folder, tmp_path, page):
    path = shard_paths(folder)[1]
    flip(path, page * 32768 + 99)
    report, dataset = verify(folder), opened(folder)
    (problem,) = report["problems"]
    assert (problem["file"], problem["page"], report["ok"]) == (path.name, page, False)
    refused = {index for index in range(600) if unreadable(dataset, index)}
    assert lost(report) == refused and report["lost"] == len(refused) > 0
    assert repair(folder, tmp_path / "saved")["salvaged"] == 600 - len(refused)
    kept = [item for index, item in enumerate(ITEMS) if index not in refused]
    assert plain(read(tmp_path / "saved")) == plain(kept)


def test_whole_shards_that_are_lost(folder, tmp_path):
    first, second, third = shard_paths(folder)
    count = len(opened(third))
    os.truncate(first, 70_000)
    second.unlink()
    flip(third, -1)  # the manifest knows all that the footer did
    report = repair(folder, tmp_path / "saved")
    assert [p["file"] for p in report["problems"]] == [first.name, second.name, third.name]
    assert lost(report) == set(range(600 - count))
    assert plain(read(tmp_path / "saved")) == plain(ITEMS[-count:])


def test_a_replaced_shard_is_not_salvaged(tmp_path):
    write_paged({"x": np.arange(2000)}, tmp_path / "data", shard_bytes=8000)
    shutil.copy(*shard_paths(tmp_path / "data"))
    assert lost(repair(tmp_path / "data", tmp_path / "saved")) == set(range(1000, 2000))
    assert read(tmp_path / "saved") == [{"x": x} for x in range(1000)]


@pytest.mark.parametrize("harm", [os.unlink, lambda path: flip(path, 200)])
def test_the_manifest_is_rebuilt_byte_for_byte(folder, harm):
    write_paged(ITEMS[:9], folder, append=True)
    before = contents(folder)
    harm(folder / MANIFEST)
    assert [problem["file"] for problem in verify(folder)["problems"]] == [MANIFEST]
    report = repair(folder)
    assert report["rebuilt"] and report["ok"] and contents(folder) == before


def test_rebuilding_tells_of_gaps(folder):
    (folder / MANIFEST).unlink()
    shard_paths(folder)[1].unlink()
    report = repair(folder)
    assert report["rebuilt"] and not report["ok"] and "missing" in report["problems"][0]["cause"]


def test_rebuilding_does_not_mix_two_writes(folder, tmp_path):
    write_paged(ITEMS[:9], tmp_path / "other")
    shutil.copy(shard_paths(tmp_path / "other")[0], folder)
    (folder / MANIFEST).unlink()
    with pytest.raises(UsageError, match="several writes"):
        repair(folder)


def test_an_unfinished_dataset_is_salvaged_but_not_passed_off_as_whole(tmp_path):
    write_paged(ITEMS, tmp_path / "data", shard_bytes=160_000, part=(0, 3))
    assert not verify(tmp_path / "data")["ok"]
    with pytest.raises(UsageError, match="unfinished"):
        repair(tmp_path / "data")
    count = repair(tmp_path / "data", tmp_path / "saved")["salvaged"]
    assert count > 100 and plain(read(tmp_path / "saved")) == plain(ITEMS[:count])
