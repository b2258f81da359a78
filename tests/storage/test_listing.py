import os
import pickle
from pathlib import Path

import pytest
from support.servers import FileHandler, file_server, s3_options
from support.storage import write_mds_index, write_saved_state

import shardpipes as sp
from shardpipes import DataError, UsageError
from shardpipes.extend import Source


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def listed(root, source):
    return [os.path.relpath(shard.path, root) for shard in sp.list_shards(source)]


def read(shard):
    with shard.open() as stream:
        return stream.read()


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
        sp.list_shards(tmp_path / "s{08..11}")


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
    commands = sp.list_shards(f"pipe:printf %s '{pattern}'", allow_commands=True)
    assert [read(command).decode() for command in commands] == names


def test_an_empty_choice_in_braces_is_the_folder(tmp_path):
    touch(tmp_path, "a", "b")
    assert listed(tmp_path, tmp_path / "{b,}") == ["b", "a", "b"]


def test_a_giant_brace_pattern_is_refused(tmp_path):
    for pattern in ("{0..99999999999}", "{0..9999}{0..9999}"):
        with pytest.raises(UsageError, match="narrow it"):
            sp.list_shards(tmp_path / pattern)


def test_brackets_and_braces_that_exist_are_literal(tmp_path):
    touch(tmp_path, "set [v2] {a,b}/x[1].npy", "set [v2] {a,b}/x1.npy", "set [v2] {a,b}/x2.npy")
    root = tmp_path / "set [v2] {a,b}"
    assert listed(root, root / "x[1].npy") == ["x[1].npy"]
    assert listed(root, root / "x[12].npy") == ["x1.npy", "x2.npy"]
    assert listed(root, root / "x{1,2}.npy") == ["x1.npy", "x2.npy"]
    assert len(sp.list_shards(root)) == len(sp.list_shards(root / "*.npy")) == 3


def test_deep_globs_follow_links_but_not_loops(tmp_path):
    touch(tmp_path, "d/1", "d/a/2", "d/a/b/3", "d/.git/4", "elsewhere/5")
    (tmp_path / "d/a/up").symlink_to(tmp_path / "d")
    (tmp_path / "d/link").symlink_to(tmp_path / "elsewhere")
    assert listed(tmp_path, tmp_path / "d/**") == ["d/1", "d/a/2", "d/a/b/3", "d/link/5"]
    assert listed(tmp_path, f"{tmp_path}/d/link/../d/1") == ["d/1"]
    (tmp_path / "d/self").symlink_to("self")
    assert listed(tmp_path, tmp_path / "d/**/[35]") == ["d/a/b/3", "d/link/5"]


class WithFolderMarker(FileHandler):
    """Lists the folder a/b as an empty object too, as some stores do."""

    def listing(self, bucket, prefix):
        marker = b"<Contents><Key>a/b</Key><Size>0</Size><ETag>0</ETag></Contents>"
        body = super().listing(bucket, prefix)[2].replace(b"<Contents>", marker + b"<Contents>", 1)
        return 200, {"Content-Length": str(len(body))}, body


def test_a_bucket_is_globbed_as_a_disk_is(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    touch(root := tmp_path / "bucket", "1", "a/2", "a/10", "a/b/3", "a/b/4.tmp", "a-1/5", ".git/6")
    with file_server(tmp_path, WithFolderMarker) as server:
        for pattern, names in {
            "**": ["1", "a/2", "a/10", "a/b/3", "a-1/5"],
            "*/*": ["a/2", "a/10", "a-1/5"],
            "**/b/?": ["a/b/3"],
            "**/*.tmp": ["a/b/4.tmp"],
        }.items():
            assert listed(root, root / pattern) == names
            found = sp.list_shards(f"s3://bucket/{pattern}", storage_options=s3_options(server.url))
            assert [shard.path for shard in found] == [f"s3://bucket/{name}" for name in names]


def test_a_broken_link_is_not_passed_over(tmp_path):
    touch(tmp_path, "a")
    (tmp_path / "b").symlink_to("gone")
    with pytest.raises(DataError, match="b is a broken link"):
        sp.list_shards(tmp_path)


def test_home_and_relative_paths(tmp_path, monkeypatch):
    touch(tmp_path, "data/a")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for source in ("~/data", Path("data")):
        assert list(sp.list_shards(source)) == list(sp.list_shards(tmp_path / "data/a"))


def test_manifests_stand_for_their_folders(tmp_path):
    touch(tmp_path, "p1/listed", "p1/x", "p2/y")
    write_saved_state(tmp_path / "p1", "listed")
    assert listed(tmp_path, tmp_path / "p*") == ["p1/listed", "p2/y"]
    with pytest.raises(UsageError, match="subfolders"):
        sp.list_shards(tmp_path)


@pytest.mark.parametrize("source", [None, 3, "", [], {"a"}, "a\0b", "/no/such/*.tar"])
def test_bad_sources(source):
    with pytest.raises(UsageError):
        sp.list_shards(source)


@pytest.mark.parametrize(
    "storage",
    [{"cache": 1}, {"cache_bytes": -1}, {"cache_dir": 3}, {"storage_options": "x"}],
)
def test_bad_keywords(tmp_path, storage):
    sp.write_npy(tmp_path / "a.npy", [1])
    with pytest.raises(UsageError, match=rf"\b{next(iter(storage))}\b"):
        sp.open_dataset(tmp_path / "a.npy", **storage)


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", "..\\x", "", ".", "a\0", "s3://b", 3])
def test_names_cannot_leave_the_dataset(tmp_path, name):
    touch(tmp_path, "x", "mds/y", "saved/y")
    write_mds_index(tmp_path / "mds", {name: 8})
    write_saved_state(tmp_path / "saved", name)
    for folder in ("mds", "saved") if isinstance(name, str) else ("mds",):
        with pytest.raises(DataError, match="inside its own folder"):
            sp.list_shards(tmp_path / folder)


def test_names_are_never_patterns_or_commands(tmp_path):
    touch(tmp_path, "sub/x", "pipe:true")
    write_saved_state(tmp_path, "./sub/x", "pipe:true")
    assert list(map(read, sp.list_shards(tmp_path, allow_commands=True))) == [
        b"sub/x",
        b"pipe:true",
    ]
    write_saved_state(tmp_path, "sub/*")
    with pytest.raises(DataError, match=r"'sub/\*', which is missing"):
        sp.list_shards(tmp_path)


def test_redaction(tmp_path):
    touch(tmp_path, "a")
    with file_server(tmp_path) as server:
        [shard] = sp.list_shards(f"{server.url}/a?sig=1&b=2".replace("//", "//me:pw@"))
        assert shard.path == f"{server.url}/a"
        [shard] = sp.list_shards(f"pipe:curl '{server.url}/a?sig=1' | cat", allow_commands=True)
        assert shard.path == f"pipe:curl '{server.url}/a' | cat"


def test_commands_run_only_when_allowed_and_only_when_opened(tmp_path):
    source = f"pipe:touch {tmp_path}/ran; echo {{1..2}}"
    with pytest.raises(UsageError, match="allow_commands=True"):
        sp.list_shards(source)
    shards = pickle.loads(pickle.dumps(list(sp.list_shards(source, allow_commands=True))))
    assert not (tmp_path / "ran").exists()
    with shards[1].open() as stream:
        assert stream.read() == b"2\n"
    with pytest.raises(UsageError, match="stream"):
        Source(shards[0])


def test_a_failed_command_is_an_error():
    [shard] = sp.list_shards("pipe:echo half; exit 7", allow_commands=True)
    with shard.open() as stream, pytest.raises(DataError, match="exit status 7"):
        stream.read()


def test_closing_ends_a_command():
    [shard] = sp.list_shards("pipe:echo $$; exec sleep 60", allow_commands=True)
    with shard.open() as stream:
        pid = int(stream.readline())
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
