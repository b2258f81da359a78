"""The folders that writers fill: only a second writer meets a name that is taken or gone."""

import os
import pickle
import random

import pytest
from support.servers import proxy, s3_options, seaweedfs

from shardpipes import DataError
from shardpipes.storage.folder import open_folder

DATA = random.Random(0).randbytes(12_000_000)


@pytest.fixture
def s3(tmp_path_factory, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path))
    with seaweedfs(tmp_path_factory.mktemp("weed")) as url, proxy(url) as server:
        yield server


def test_local_folder(tmp_path):
    folder = pickle.loads(pickle.dumps(open_folder(tmp_path / "new/deep")))
    assert (folder.list(), folder.read("a")) == ({}, None)
    assert folder.put("a", b"first", exclusive=True)
    assert not folder.put("a", b"second", exclusive=True)
    (tmp_path / "moved").write_text("moved")
    assert folder.put("b", tmp_path / "moved")
    assert not (tmp_path / "moved").exists()
    assert (folder.list(), folder.read("a")) == ({"a": 5, "b": 5}, b"first")
    folder.delete("a")
    folder.delete("a")
    assert os.listdir(folder.local) == ["b"]


@pytest.mark.s3
def test_folder_in_a_bucket(s3, tmp_path):
    folder = open_folder("s3://bucket/set", s3_options(s3.url))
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


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", "..\\x", "", ".", "a\0", "s3://b", 3])
def test_nothing_is_put_outside_the_folder(tmp_path, name):
    with pytest.raises(DataError):
        open_folder(tmp_path / "set").put(name, b"")
