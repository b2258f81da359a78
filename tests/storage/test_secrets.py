"""Keys and tokens reach their own server and this job's workers, and nothing else."""

import multiprocessing
import pickle
import subprocess
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from support.servers import file_server, s3_options

import shardpipes as sp


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    (tmp_path / "bucket").mkdir()
    np.save(tmp_path / "bucket/a.npy", np.arange(4))
    with file_server(tmp_path) as server:
        yield server


def numbers(shards):
    return [int(sample["data"]) for sample in shards.read_npy()]


def headers(**given):
    return {"client_options": {"default_headers": given}}


def test_headers_do_not_follow_a_redirect(server):
    with file_server(server.root) as front:
        front.fault = lambda method, path: (302, {"Location": server.url + path})
        options = headers(**{"X-Api-Key": "hush", "PRIVATE-TOKEN": "hush"})
        shards = sp.list_shards(f"{front.url}/bucket/a.npy", storage_options=options)
        assert numbers(shards) == [0, 1, 2, 3]
    assert {request.headers["X-Api-Key"] for request in front.log} == {"hush"}
    assert server.log and not any("hush" in str(request.headers) for request in server.log)


@pytest.mark.parametrize("scheme", ["s3", "ftp"])
def test_a_login_in_the_name_of_a_bucket_is_refused_and_not_shown(server, scheme):
    with pytest.raises(sp.UsageError, match=f"^{scheme}://bucket holds a login"):
        sp.list_shards(f"{scheme}://me:hush@bucket/a.npy", storage_options=s3_options(server.url))


def with_secrets(server):
    url, keys = f"{server.url}/bucket/a.npy", {**s3_options(server.url), "session_token": "hush"}
    return [
        sp.list_shards(f"{url}?sig=hush"),
        sp.list_shards(f"{url}?api_key=hush"),
        sp.list_shards(url.replace("//", "//me:hush@")),
        sp.list_shards(url, storage_options=headers(Cookie="hush")),
        sp.list_shards("s3://bucket/a.npy", storage_options=keys),
    ]


def test_a_pickle_holds_no_secret_and_works_in_its_own_process(server):
    for shards in with_secrets(server):
        assert b"hush" not in pickle.dumps(shards.read_npy())
        assert numbers(pickle.loads(pickle.dumps(shards))) == [0, 1, 2, 3]


def test_a_pool_gets_the_secrets_of_pipes_that_were_built_after_it(server):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(int).result()
        assert list(pool.map(numbers, with_secrets(server))) == [[0, 1, 2, 3]] * 5


def test_another_program_is_told_why_it_lacks_them(server):
    plain = sp.list_shards(f"{server.url}/bucket/a.npy?download=true")
    code = "import pickle, sys\nfor p in pickle.load(sys.stdin.buffer): print(len(p.read_npy()))"
    sent = pickle.dumps([plain, with_secrets(server)[0]])
    result = subprocess.run([sys.executable, "-c", code], input=sent, capture_output=True)
    assert result.stdout == b"4\n" and b"Build the pipe in this process" in result.stderr


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ('false -sf -H "Token: hush" http://h/a.tar?s=hush', "false -sf -H *** http://h/a.tar"),
        ("KEY=hush false s3 cp s3://b/a.tar -", "*** false s3 cp s3://b/a.tar -"),
        ("true -u me:hush --key=hush|false -p hush a.tar", "true -u *** *** | false -p *** a.tar"),
        ("false ftp://me:hush@h/a.tar", "false ***"),
    ],
)
def test_a_command_shows_no_argument_that_may_be_a_secret(command, shown):
    shards = sp.list_shards(f"pipe:{command}", allow_commands=True)
    assert shards.peek().path == f"pipe:{shown}"
    with pytest.raises(sp.DataError, match="exit status 1") as failed:
        list(pipe := shards.read_tar())
    with pytest.raises(sp.UsageError, match="allow_commands") as refused:
        sp.list_shards(f"pipe:{command}")
    errors = [traceback.format_exception(each.value) for each in (failed, refused)]
    assert "hush" not in str([pipe, errors, pickle.dumps(pipe), pipe.checkpoint(0, 0)])
