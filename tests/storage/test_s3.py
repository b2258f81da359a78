"""Listing and reading on a real S3 server."""

import os
import random
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.buckets import s3_client
from support.peer_writers import tar_bytes
from support.servers import S3_KEYS, proxy, s3_options, seaweedfs

import shardpipes as sp
from shardpipes import DataError, UsageError
from shardpipes.extend import Source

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
        client, prefix = s3_client(s3_server), uuid.uuid4().hex
        server.folder = f"s3://bucket/{prefix}"
        server.put = lambda name, data: client.put_object(
            Bucket="bucket", Key=f"{prefix}/{name}", Body=data
        )
        yield server


def find(s3, pattern="", options=None):
    options = s3_options(s3.url) if options is None else options
    return list(sp.list_shards(s3.folder + pattern, storage_options=options))


def names(s3, pattern=""):
    return [shard.path[len(s3.folder) + 1 :] for shard in find(s3, pattern)]


def read(shard):
    with shard.open() as stream:
        return stream.read()


def test_patterns(s3):
    stored = ["a10.tar", "a2.tar", "é [1] +%20#.npy", ".hidden", "x.tmp", "[v2]/b1", "[v2]/c/b2"]
    for name in stored:
        s3.put(name, name.encode())
    assert names(s3) == names(s3, "/") == ["a2.tar", "a10.tar", "é [1] +%20#.npy"]
    assert names(s3, "/*.tar") == names(s3, "/a{2,10}.tar") == ["a2.tar", "a10.tar"]
    assert names(s3, "/a[0-9].tar") == ["a2.tar"]
    assert names(s3, "/[v2]") == names(s3, "/[v2]/*") == ["[v2]/b1"]
    assert names(s3, "/**/b?") == ["[v2]/b1", "[v2]/c/b2"]
    assert read(find(s3, f"/{stored[2]}")[0]).decode() == stored[2]
    with pytest.raises(UsageError, match="no file matches"):
        find(s3, "/a")
    s3.put("state.json", b'{"_data_files": [{"filename": "a10.tar"}]}')
    assert names(s3) == ["a10.tar"]


def test_long_listings_are_complete_and_take_few_requests(s3):
    wanted = [f"{number}.tar" for number in range(1100)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: s3.put(name, tar_bytes([(f"{name[:-4]}.txt", b"x")])), wanted))
    s3.log.clear()
    assert names(s3) == names(s3, "/**") == names(s3, "/{0..1099}.tar") == wanted
    tars = sp.list_shards(s3.folder, storage_options=s3_options(s3.url))
    assert tars.read_tar().peek()["txt"] == b"x"  # which looks for an index beside each
    assert sum(r.method != "GET" or not r.path.endswith(".tar") for r in s3.log) < 200


def test_faults_and_changes(s3):
    s3.put("data", DATA)
    [listed], [asked] = find(s3), find(s3, "/data")
    assert Source(listed).identity == Source(asked).identity
    s3.log.clear()
    s3.fail(503, "cut", "drop", "cut")
    assert bytes(Source(listed).read_at(0, 3 << 20)) == DATA[: 3 << 20]
    assert s3.fetched() < 1.05 * (3 << 20)
    s3.put("data", DATA[::-1])
    with pytest.raises(DataError, match="has changed"):
        read(listed)
    assert read(find(s3)[0]) == DATA[::-1]


def test_wrong_keys_are_refused_and_not_shown(s3):
    with pytest.raises(DataError, match="403") as caught:
        find(s3, options={**s3_options(s3.url), "secret_access_key": "hush"})
    assert "hush" not in "".join(traceback.format_exception(caught.value, limit=0))
    asked = [(request.method, request.target) for request in s3.log]
    assert len(asked) == len(set(asked)) <= 9  # a file, a listing and each kind of manifest


def test_the_usual_credentials(s3, monkeypatch, tmp_path):
    s3.put("a", b"x")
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
