import os
import pickle
import random
from pathlib import Path

import pytest

from shardpipes import DataError, UsageError
from shardpipes.storage import list_files
from shardpipes.storage.folder import open_folder
from shardpipes.storage.names import check_name, join_url, redact, split_url
from shardpipes.storage.patterns import expand_braces
from shardpipes.storage.remote.catalog import Catalog
from shardpipes.storage.remote.listing import _as_glob
from shardpipes.storage.shard import open_file, sibling

COMMANDS = {"allow_commands": True}


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def listed(root, source, **keywords):
    return [os.path.relpath(shard.path, root) for shard in list_files(source, **keywords)]


def test_a_folder_is_in_natural_order_without_litter(tmp_path):
    wanted = ["a-01.tar", "a-1.tar", "a-2.tar", "a-10.tar", "b.tar", "é 1.tar"]
    touch(tmp_path, *wanted[::-1], ".a", "._a.tar", "a.tar.tmp", "a.tar~", "_SUCCESS", "sub/c.tar")
    for source in (tmp_path, f"{tmp_path}/", f"{tmp_path}/*", f"file://{tmp_path}"):
        assert listed(tmp_path, source) == wanted
    assert listed(tmp_path, tmp_path / "a.tar.tmp") == ["a.tar.tmp"]
    assert listed(tmp_path, tmp_path / "*.tmp") == ["a.tar.tmp"]


def test_lists_and_braces_keep_their_order_and_miss_nothing(tmp_path):
    touch(tmp_path, "s08", "s09", "s10")
    assert listed(tmp_path, tmp_path / "s{10..08}") == ["s10", "s09", "s08"]
    assert listed(tmp_path, [tmp_path / "s10", [tmp_path / "s0*"]]) == ["s10", "s08", "s09"]
    with pytest.raises(UsageError, match=r"no file matches .*s11"):
        list_files(tmp_path / "s{08..11}")


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("{8..10}", ["8", "9", "10"]),
        ("{a,b}{0..1}", ["a0", "a1", "b0", "b1"]),
        ("x{a,{1..2},}", ["xa", "x1", "x2", "x"]),
        ("{plain}{", ["{plain}{"]),
        ("{a,}", ["a", ""]),
        ("${0..1}\\{a,b}", ["$0\\a", "$0\\b", "$1\\a", "$1\\b"]),
    ],
)
def test_braces(pattern, names):
    assert expand_braces(pattern) == names


def test_a_giant_brace_pattern_is_refused():
    for pattern in ("{0..99999999999}", "{0..9999}{0..9999}"):
        with pytest.raises(UsageError, match="narrow it"):
            expand_braces(pattern)


def test_brackets_and_braces_that_exist_are_literal(tmp_path):
    touch(tmp_path, "set [v2] {a,b}/x[1].npy", "set [v2] {a,b}/x1.npy", "set [v2] {a,b}/x2.npy")
    root = tmp_path / "set [v2] {a,b}"
    assert listed(root, root / "x[1].npy") == ["x[1].npy"]
    assert listed(root, root / "x[12].npy") == ["x1.npy", "x2.npy"]
    assert listed(root, root / "x{1,2}.npy") == ["x1.npy", "x2.npy"]
    assert len(list_files(root)) == len(list_files(root / "*.npy")) == 3


def test_deep_globs_follow_links_but_not_loops(tmp_path):
    touch(tmp_path, "d/1", "d/a/2", "d/a/b/3", "d/.git/4", "elsewhere/5")
    (tmp_path / "d/a/up").symlink_to(tmp_path / "d")
    (tmp_path / "d/link").symlink_to(tmp_path / "elsewhere")
    assert listed(tmp_path, tmp_path / "d/**") == ["d/1", "d/a/2", "d/a/b/3", "d/link/5"]
    assert listed(tmp_path, f"{tmp_path}/d/link/../d/1") == ["d/1"]
    (tmp_path / "d/self").symlink_to("self")
    assert listed(tmp_path, tmp_path / "d/**/[35]") == ["d/a/b/3", "d/link/5"]


def test_a_bucket_is_globbed_as_a_disk_is(tmp_path, monkeypatch):
    keys = ["1", "a/2", "a/10", "a/b/3", "a/b/4.tmp", "a-1/5", ".git/6"]
    touch(tmp_path, *keys)
    objects = {**dict.fromkeys(keys, (1, "v")), "a/b": (0, "v")}  # with a folder's marker
    monkeypatch.setattr(Catalog, "walk", lambda self, folder: objects)
    for pattern, names in {
        "**": ["1", "a/2", "a/10", "a/b/3", "a-1/5"],
        "*/*": ["a/2", "a/10", "a-1/5"],
        "**/b/?": ["a/b/3"],
        "**/*.tmp": ["a/b/4.tmp"],
    }.items():
        assert listed(tmp_path, tmp_path / pattern) == names
        found = _as_glob(f"s3://bucket/{pattern}", (), Catalog(None))
        assert [url for url, _ in found] == [f"s3://bucket/{name}" for name in names]


def test_a_broken_link_is_not_passed_over(tmp_path):
    touch(tmp_path, "a")
    (tmp_path / "b").symlink_to("gone")
    with pytest.raises(DataError, match="b is a broken link"):
        list_files(tmp_path)


def test_home_and_relative_paths(tmp_path, monkeypatch):
    touch(tmp_path, "data/a")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert list_files("~/data") == list_files(Path("data")) == list_files(tmp_path / "data/a")


def test_markers_stand_for_their_folders(tmp_path):
    touch(tmp_path, "p1/index.json", "p1/x", "p2/y")
    assert listed(tmp_path, tmp_path / "p*", markers=["index.json"]) == ["p1/index.json", "p2/y"]
    with pytest.raises(UsageError, match="subfolders"):
        list_files(tmp_path)


@pytest.mark.parametrize("source", [None, 3, "", [], {"a"}, "a\0b", "/no/such/*.tar"])
def test_bad_sources(source):
    with pytest.raises(UsageError):
        list_files(source)


@pytest.mark.parametrize(
    "storage",
    [{"cache": 1}, {"cache_bytes": -1}, {"cache_dir": 3}, {"storage_options": "x"}],
)
def test_bad_keywords(tmp_path, storage):
    touch(tmp_path, "a")
    with pytest.raises(UsageError, match=next(iter(storage))):
        list_files(tmp_path, storage=storage)


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", "..\\x", "", ".", "a\0", "s3://b", 3])
def test_names_cannot_leave_the_dataset(tmp_path, name):
    touch(tmp_path, "x", "set/manifest")
    with pytest.raises(DataError, match="inside its own folder"):
        sibling(list_files(tmp_path / "set")[0], name)
    with pytest.raises(DataError):
        open_folder(tmp_path / "set").put(name, b"")


def test_names_are_never_patterns_or_commands(tmp_path):
    touch(tmp_path, "manifest", "sub/x", "pipe:true")
    [manifest] = list_files(tmp_path / "manifest", storage=COMMANDS)
    assert sibling(manifest, "./sub/x").size == 5
    assert sibling(manifest, "sub/*") is None
    with sibling(manifest, "pipe:true").open() as stream:
        assert stream.read() == b"pipe:true"


def test_accepted_names_stay_inside():
    rng = random.Random(0)
    pieces = ["..", ".", "/", "\\", "a", "%2e", "%2f", "?", "#", "~", ":", "@"]
    for _ in range(5000):
        try:
            name = check_name("".join(rng.choices(pieces, k=rng.randint(1, 6))), "manifest")
        except DataError:
            continue
        assert os.path.normpath(os.path.join("/set", name)).startswith("/set/")
        url = join_url("http://host/set?key", name)
        assert url.count("?") == 1
        assert split_url(url)[1] == name.rpartition("/")[2]


def test_redaction():
    assert redact("https://me:pw@host/a?sig=1&b=2") == "https://host/a"
    assert redact("pipe:curl 'http://host/a?sig=1' | cat") == "pipe:curl 'http://host/a' | cat"


def test_commands_run_only_when_allowed_and_only_when_opened(tmp_path):
    source = f"pipe:touch {tmp_path}/ran; echo {{1..2}}"
    with pytest.raises(UsageError, match="allow_commands=True"):
        list_files(source)
    shards = pickle.loads(pickle.dumps(list_files(source, storage=COMMANDS)))
    assert not (tmp_path / "ran").exists()
    with shards[1].open() as stream:
        assert stream.read() == b"2\n"
    with pytest.raises(UsageError, match="stream"):
        open_file(shards[0])


def test_a_failed_command_is_an_error():
    [shard] = list_files("pipe:echo half; exit 7", storage=COMMANDS)
    with shard.open() as stream, pytest.raises(DataError, match="exit status 7"):
        stream.read()


def test_closing_ends_a_command():
    [shard] = list_files("pipe:echo $$; exec sleep 60", storage=COMMANDS)
    with shard.open() as stream:
        pid = int(stream.readline())
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_local_folder(tmp_path):
    folder = pickle.loads(pickle.dumps(open_folder(tmp_path / "new/deep")))
    assert (folder.list(), folder.read("a")) == ({}, None)
    assert folder.put("a", b"first", exclusive=True)
    assert not folder.put("a", b"second", exclusive=True)
    touch(tmp_path, "moved")
    assert folder.put("b", tmp_path / "moved")
    assert not (tmp_path / "moved").exists()
    assert (folder.list(), folder.read("a")) == ({"a": 5, "b": 5}, b"first")
    folder.delete("a")
    folder.delete("a")
    assert os.listdir(folder.local) == ["b"]
