import os
import pickle
import shutil
import tarfile
from pathlib import Path

import pytest
from support.internals import set_limits
from support.peer_writers import dali_index, make_tar, numbered
from support.reading import batch_of, identity, is_indexed, shards_of, take, why_streamed

from shardpipes import DataError, index_tar

GOLDEN = Path(__file__).parents[1] / "golden" / "tar-v1"


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


def our_index(tar):
    index_tar(tar)
    return tar.with_name(tar.name + ".sp.idx")


@pytest.fixture(params=["ours", "dali", "dali, parsed late"])
def write_index(request, monkeypatch):
    """Writes an index. Scanning is made dear, so that only an index can give a length."""
    set_limits(monkeypatch, tar_scan_budget=0)
    if "late" in request.param:
        set_limits(monkeypatch, dali_budget=1)
    return our_index if request.param == "ours" else dali_index


def two_shards(folder, write_index):
    paths = [make_tar(folder / f"{n}.tar", numbered(range(3 * n, 3 * n + 3))) for n in range(2)]
    for path in paths:
        write_index(path)
    return paths


def test_version_1_is_read_and_keeps_its_identity(tmp_path, monkeypatch):
    set_limits(monkeypatch, tar_scan_budget=0)
    assert take(shards_of(GOLDEN / "a.tar").read_tar(), [1, 0]) == [
        {"__key__": "dir/é", "txt": b""},
        {"__key__": "a", "txt": b"text", "seg.png": b"mask"},
    ]
    copy = Path(shutil.copy(GOLDEN / "a.tar", tmp_path))
    index_tar(copy)
    assert identity(shards_of(copy).read_tar()) == identity(shards_of(GOLDEN / "a.tar").read_tar())


def test_an_index_survives_a_copy(write_index, tmp_path):
    (tmp_path / "old").mkdir()
    before = shards_of(*two_shards(tmp_path / "old", write_index)).read_tar()
    new = shutil.copytree(tmp_path / "old", tmp_path / "new")
    os.utime(new / "1.tar", (2e9, 2e9))
    after = pickle.loads(pickle.dumps(shards_of(new / "0.tar", new / "1.tar").read_tar()))
    assert (len(after), identity(after)) == (6, identity(before))
    assert list(after) == list(shards_of(new / "*.tar").read_tar(index=False))


def test_indexing_keeps_the_identity_and_other_content_changes_it(tmp_path):
    path = make_tar(tmp_path / "a.tar", [("a.txt", b"one")])
    scanned = identity(shards_of(path).read_tar())
    assert index_tar(path) == 1
    assert identity(shards_of(path).read_tar()) == scanned
    assert (
        identity(shards_of(make_tar(tmp_path / "b.tar", [("a.txt", b"two")])).read_tar()) != scanned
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
        list(shards_of(*paths).read_tar())


def test_the_index_of_an_empty_tar_can_be_stale(tmp_path):
    index_tar(make_tar(tmp_path / "a.tar", []))
    with pytest.raises(DataError, match="stale"):
        shards_of(make_tar(tmp_path / "a.tar", numbered([1]))).read_tar()


@pytest.mark.parametrize("length", [4096, 6144, 6656])
def test_an_index_does_not_hide_a_cut(write_index, length, tmp_path):
    paths = two_shards(tmp_path, write_index)
    os.truncate(paths[1], length)
    with pytest.raises(DataError, match="cut short"):
        take(shards_of(*paths).read_tar(), [3])


def test_only_the_tars_that_are_read_are_opened(write_index, tmp_path):
    paths = two_shards(tmp_path, write_index)
    shards = shards_of(*paths)
    paths[0].unlink()
    assert batch_of(shards.read_tar(), [5, 3])["cls"] == [b"5", b"3"]


def test_workers_get_no_table(tmp_path):
    path = make_tar(tmp_path / "a.tar", numbered(range(1000)))
    index_tar(path)
    dataset = shards_of(path).read_tar()
    list(dataset)
    assert len(pickle.dumps(dataset)) < 5000


def test_the_choice_follows_the_listed_sizes(tmp_path, monkeypatch):
    set_limits(monkeypatch, tar_scan_budget=2 << 20, tar_file_cost=1 << 20)
    shards = shards_of(*(make_tar(tmp_path / f"{n}.tar", numbered([n])) for n in range(3)))
    assert is_indexed(shards_of(tmp_path / "[01].tar").read_tar())
    assert "shardpipes index" in why_streamed(shards)
    assert len(shards.read_tar(index=True)) == 3
    index_tar(tmp_path / "1.tar")
    assert len(shards.read_tar()) == 3
    assert "--dotted-keys" in why_streamed(shards, dotted_keys=True)
    assert not is_indexed(shards.read_tar(index=False))


def test_a_huge_file_is_not_touched(tmp_path):
    path = tmp_path / "a.tar"
    path.write_bytes(b"no tar")
    os.truncate(path, 2 << 30)
    assert "too large to scan" in why_streamed(shards_of(path), format="tar")


def test_a_later_version_is_refused_by_number(tmp_path):
    path = make_tar(tmp_path / "a.tar", numbered([1]))
    index = our_index(path)
    index.write_bytes(b"SPTARIDX\3" + index.read_bytes()[9:])
    with pytest.raises(DataError, match=r"a\.tar\.sp\.idx .*version 3"):
        shards_of(path).read_tar()


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_awkward_names_in_a_dali_index(format, tmp_path, monkeypatch):
    set_limits(monkeypatch, tar_scan_budget=0)
    names = ["a b/c 1 2.JPG", "雪.seg.png", "n" * 200 + ".jpg", "a b/c 1 2.txt", "README"]
    path = make_tar(tmp_path / "a.tar", [(name, name.encode()) for name in names], format)
    scanned = list(shards_of(path).read_tar(index=True))
    dali_index(path)
    assert list(shards_of(path).read_tar()) == scanned


def test_what_a_dali_index_that_is_parsed_late_cannot_do(tmp_path, monkeypatch):
    set_limits(monkeypatch, dali_budget=1)
    paths = two_shards(tmp_path, dali_index)
    dali_index(make_tar(paths[1], [("a.jpg", b"1")]))
    with pytest.raises(DataError, match=r"has the field 'jpg'.*fields="):
        list(shards_of(*paths).read_tar())
    named = shards_of(*paths).read_tar(["jpg", "cls"])
    assert take(named, [0, 3]) == [{"cls": b"0"}, {"jpg": b"1"}]
    dali_index(make_tar(paths[1], [("a.cls", b"1"), ("b.cls", b"2"), ("a.txt", b"3")]))
    with pytest.raises(DataError, match="2 samples where DALI's index counts 3"):
        list(shards_of(*paths).read_tar())


def test_an_idx_of_another_tool_is_ignored(tmp_path):
    (tmp_path / "a.idx").write_text("0 1024\n")
    assert len(shards_of(make_tar(tmp_path / "a.tar", numbered([1]))).read_tar()) == 1
