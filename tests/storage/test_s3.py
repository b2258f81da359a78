"""Listing, reading and writing on a real S3 server."""

import os
import random
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.servers import S3_KEYS, proxy, s3_options, seaweedfs

from shardpipes import DataError, UsageError
from shardpipes.storage import list_files
from shardpipes.storage.folder import open_folder
from shardpipes.storage.shard import open_file, sibling

pytestmark = pytest.mark.s3
DATA = random.Random(0).randbytes(12_000_000)


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("weed")) as url:
        yield url


@pytest.fixture
def s3(s3_server, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path))
    with proxy(s3_server) as server:
        server.folder = open_folder(f"s3://bucket/{uuid.uuid4().hex}", s3_options(server.url))
        yield server


def find(s3, pattern="", options=None, **keywords):
    storage = {"storage_options": s3_options(s3.url) if options is None else options}
    return list_files(s3.folder.url + pattern, storage=storage, **keywords)


def names(s3, pattern="", **keywords):
    return [shard.path[len(s3.folder.url) + 1 :] for shard in find(s3, pattern, **keywords)]


def read(shard):
    with shard.open() as stream:
        return stream.read()


def test_folder(s3, tmp_path):
    folder = s3.folder
    assert (folder.list(), folder.read("a"), folder.local) == ({}, None, None)
    assert folder.put("a", b"first", exclusive=True)
    assert not folder.put("a", b"second", exclusive=True)
    (tmp_path / "big").write_bytes(DATA)
    s3.fail(503, method="PUT")
    assert folder.put("big", tmp_path / "big")
    assert not (tmp_path / "big").exists()
    assert folder.list() == {"a": 5, "big": len(DATA)}
    assert (folder.read("a"), folder.read("big")) == (b"first", DATA)
    folder.delete("a")
    folder.delete("a")
    assert list(folder.list()) == ["big"]


def test_patterns(s3):
    stored = ["a10.tar", "a2.tar", "é [1] +%20#.npy", ".hidden", "x.tmp", "[v2]/b1", "[v2]/c/b2"]
    for name in stored:
        s3.folder.put(name, name.encode())
    assert names(s3) == names(s3, "/") == ["a2.tar", "a10.tar", "é [1] +%20#.npy"]
    assert names(s3, "/*.tar") == names(s3, "/a{2,10}.tar") == ["a2.tar", "a10.tar"]
    assert names(s3, "/a[0-9].tar") == ["a2.tar"]
    assert names(s3, "/[v2]") == names(s3, "/[v2]/*") == ["[v2]/b1"]
    assert names(s3, "/**/b?") == ["[v2]/b1", "[v2]/c/b2"]
    assert names(s3, markers=["other", "a10.tar"]) == ["a10.tar"]
    assert read(find(s3, f"/{stored[2]}")[0]).decode() == stored[2]
    with pytest.raises(UsageError, match="no file matches"):
        find(s3, "/a")


def test_long_listings_are_complete_and_take_few_requests(s3):
    wanted = [f"{number}.tar" for number in range(1100)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: s3.folder.put(name, b"x"), wanted))
    s3.log.clear()
    assert names(s3) == names(s3, "/**") == names(s3, "/{0..1099}.tar") == wanted
    assert all(sibling(shard, "none.idx") is None for shard in find(s3))
    assert len(s3.log) < 200


def test_faults_and_changes(s3):
    s3.folder.put("data", DATA)
    [listed], [asked] = find(s3), find(s3, "/data")
    assert open_file(listed).stamp == open_file(asked).stamp
    s3.log.clear()
    s3.fail(503, "cut", "drop", "cut")
    assert bytes(open_file(listed).read(0, 3 << 20)) == DATA[: 3 << 20]
    assert s3.fetched() < 1.05 * (3 << 20)
    s3.folder.put("data", DATA[::-1])
    with pytest.raises(DataError, match="has changed"):
        read(listed)
    assert read(find(s3)[0]) == DATA[::-1]


def test_wrong_keys_are_refused_and_not_shown(s3):
    with pytest.raises(DataError, match="403") as caught:
        find(s3, options={**s3_options(s3.url), "secret_access_key": "hush"})
    assert "hush" not in "".join(traceback.format_exception(caught.value, limit=0))
    assert len(s3.log) <= 2


def test_the_usual_credentials(s3, monkeypatch, tmp_path):
    s3.folder.put("a", b"x")
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
    with pytest.raises(UsageError, match="no AWS credentials"):
        find(s3, options={})
    with monkeypatch.context() as patch:
        for name, value in S3_KEYS.items():
            patch.setenv(f"AWS_{name.upper()}", value)
        assert read(find(s3, options={})[0]) == b"x"
    provider = {"credential_provider": lambda: {**S3_KEYS, "token": None, "expires_at": None}}
    assert len(find(s3, options=provider)) == 1
    (tmp_path / ".aws").mkdir()
    lines = [f"aws_{name} = {value}" for name, value in S3_KEYS.items()]
    (tmp_path / ".aws/credentials").write_text("\n".join(["[lab]", *lines]))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert len(find(s3, options={})) == 1
