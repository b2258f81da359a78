import os
import pickle
import shutil
import tarfile
from pathlib import Path

import pytest
from support.peer_answers import everything, shards_of, take
from support.peer_writers import dali_index, make_tar, numbered

from shardpipes import DataError
from shardpipes.core.dataset import Dataset, Streamed
from shardpipes.formats.tar import catalog, index_tar, open_tar

GOLDEN = Path(__file__).parents[1] / "golden" / "tar-v1"


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


def our_index(tar):
    index_tar(tar)
    return tar.with_name(tar.name + ".sp.idx")


@pytest.fixture(params=["ours", "dali", "dali, parsed late"])
def write_index(request, monkeypatch):
    """Writes an index. Scanning is made dear, so that only an index can give a Dataset."""
    monkeypatch.setattr(catalog, "_SCAN_BUDGET", 0)
    if "late" in request.param:
        monkeypatch.setattr(catalog, "_DALI_BUDGET", 1)
    return our_index if request.param == "ours" else dali_index


def two_shards(folder, write_index):
    paths = [make_tar(folder / f"{n}.tar", numbered(range(3 * n, 3 * n + 3))) for n in range(2)]
    for path in paths:
        write_index(path)
    return paths


def test_version_1_is_read_and_keeps_its_identity(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "_SCAN_BUDGET", 0)
    assert list(take(open_tar(shards_of(GOLDEN / "a.tar")), [1, 0])) == [
        {"__key__": "dir/é", "txt": b""},
        {"__key__": "a", "txt": b"text", "seg.png": b"mask"},
    ]
    copy = Path(shutil.copy(GOLDEN / "a.tar", tmp_path))
    index_tar(copy)
    assert open_tar(shards_of(copy)).identity == open_tar(shards_of(GOLDEN / "a.tar")).identity


def test_an_index_survives_a_copy(write_index, tmp_path):
    (tmp_path / "old").mkdir()
    before = open_tar(shards_of(*two_shards(tmp_path / "old", write_index)))
    new = shutil.copytree(tmp_path / "old", tmp_path / "new")
    os.utime(new / "1.tar", (2e9, 2e9))
    after = pickle.loads(pickle.dumps(open_tar(shards_of(new / "0.tar", new / "1.tar"))))
    assert (len(after), after.identity) == (6, before.identity)
    assert everything(after) == everything(open_tar(after.shards, index=False))


def test_indexing_keeps_the_identity_and_other_content_changes_it(tmp_path):
    path = make_tar(tmp_path / "a.tar", [("a.txt", b"one")])
    scanned = open_tar(shards_of(path)).identity
    assert index_tar(path) == 1
    assert open_tar(shards_of(path)).identity == scanned
    assert (
        open_tar(shards_of(make_tar(tmp_path / "b.tar", [("a.txt", b"two")]))).identity != scanned
    )


@pytest.mark.parametrize(
    "members",
    [
        numbered(range(3, 30)),
        numbered(range(3, 7)),  # fits the padding, so the size stays
        numbered(range(3, 5)),
        numbered([3, 9, 5]),
        [*numbered([3]), ("00004.cls", b"44"), *numbered([4, 5])[1:]],
    ],
    ids=["grown", "appended", "shrunk", "renamed", "resized"],
)
def test_a_stale_index_is_refused(write_index, members, tmp_path):
    paths = two_shards(tmp_path, write_index)
    make_tar(paths[1], members)
    with pytest.raises(DataError, match=r"1\.(tar|idx).*stale.*shardpipes index"):
        everything(open_tar(shards_of(*paths)))


def test_the_index_of_an_empty_tar_can_be_stale(tmp_path):
    index_tar(make_tar(tmp_path / "a.tar", []))
    with pytest.raises(DataError, match="stale"):
        open_tar(shards_of(make_tar(tmp_path / "a.tar", numbered([1]))))


@pytest.mark.parametrize("length", [4096, 6144, 6656])
def test_an_index_does_not_hide_a_cut(write_index, length, tmp_path):
    paths = two_shards(tmp_path, write_index)
    os.truncate(paths[1], length)
    with pytest.raises(DataError, match="cut short"):
        list(take(open_tar(shards_of(*paths)), [3]))


def test_only_the_tars_that_are_read_are_opened(write_index, tmp_path):
    paths = two_shards(tmp_path, write_index)
    shards = shards_of(*paths)
    paths[0].unlink()
    assert take(open_tar(shards), [5, 3]).stack()["cls"] == [b"5", b"3"]


def test_workers_get_no_table(tmp_path):
    path = make_tar(tmp_path / "a.tar", numbered(range(1000)))
    index_tar(path)
    dataset = open_tar(shards_of(path))
    everything(dataset)
    assert len(pickle.dumps(dataset)) < 3000


def test_the_choice_follows_the_listed_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "_SCAN_BUDGET", 2 * catalog._FILE_COST)
    shards = shards_of(*(make_tar(tmp_path / f"{n}.tar", numbered([n])) for n in range(3)))
    assert isinstance(open_tar(shards[:2]), Dataset)
    assert "shardpipes index" in open_tar(shards).why
    assert len(open_tar(shards, index=True)) == 3
    index_tar(shards[1])
    assert len(open_tar(shards)) == 3
    assert "--dotted-keys" in open_tar(shards, dotted_keys=True).why
    assert isinstance(open_tar(shards, index=False), Streamed)


def test_a_huge_file_is_not_touched(tmp_path):
    path = tmp_path / "a.tar"
    path.write_bytes(b"no tar")
    os.truncate(path, 2 << 30)
    assert "too large to scan" in open_tar(shards_of(path)).why


def test_a_later_version_is_refused_by_number(tmp_path):
    path = make_tar(tmp_path / "a.tar", numbered([1]))
    index = our_index(path)
    index.write_bytes(b"SPTARIDX\3" + index.read_bytes()[9:])
    with pytest.raises(DataError, match=r"a\.tar\.sp\.idx .*version 3"):
        open_tar(shards_of(path))


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_awkward_names_in_a_dali_index(format, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "_SCAN_BUDGET", 0)
    names = ["a b/c 1 2.JPG", "雪.seg.png", "n" * 200 + ".jpg", "a b/c 1 2.txt", "README"]
    path = make_tar(tmp_path / "a.tar", [(name, name.encode()) for name in names], format)
    scanned = everything(open_tar(shards_of(path), index=True))
    dali_index(path)
    assert everything(open_tar(shards_of(path))) == scanned


def test_what_a_dali_index_that_is_parsed_late_cannot_do(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "_DALI_BUDGET", 1)
    paths = two_shards(tmp_path, dali_index)
    dali_index(make_tar(paths[1], [("a.jpg", b"1")]))
    with pytest.raises(DataError, match=r"has the field 'jpg'.*fields="):
        everything(open_tar(shards_of(*paths)))
    named = open_tar(shards_of(*paths), ["jpg", "cls"])
    assert list(take(named, [0, 3])) == [{"cls": b"0"}, {"jpg": b"1"}]
    dali_index(make_tar(paths[1], [("a.cls", b"1"), ("b.cls", b"2"), ("a.txt", b"3")]))
    with pytest.raises(DataError, match="2 samples where DALI's index counts 3"):
        everything(open_tar(shards_of(*paths)))


def test_an_idx_of_another_tool_is_ignored(tmp_path):
    (tmp_path / "a.idx").write_text("0 1024\n")
    assert len(open_tar(shards_of(make_tar(tmp_path / "a.tar", numbered([1]))))) == 1
