"""Requests: listing over HTTP, faults, versions and secrets."""

import multiprocessing
import os
import pickle
import random
import select
import shutil
import socket
import time
import traceback
from datetime import timedelta
from urllib.parse import unquote

import pytest
from support.peer_writers import numbered_mds
from support.servers import FileHandler, file_server, proxy, secured
from support.storage import write_mds_index, write_saved_state

import shardpipes as sp
from shardpipes import DataError, PipeError, UsageError
from shardpipes.extend import Files, Source

DATA = random.Random(0).randbytes(3_000_001)
BRIEF = timedelta(milliseconds=2)
IMPATIENT = {
    "retry_config": {
        "max_retries": 3,
        "backoff": {"init_backoff": BRIEF, "max_backoff": 4 * BRIEF, "base": 2},
    }
}


@pytest.fixture
def server(tmp_path):
    (tmp_path / "www/set").mkdir(parents=True)
    (tmp_path / "www/set/data").write_bytes(DATA)
    write_mds_index(tmp_path / "www/set", {"data": len(DATA)})
    with file_server(tmp_path / "www") as server:
        yield server


@pytest.fixture
def find(server, tmp_path):
    def find(path="set/data", options=IMPATIENT, url=server.url):
        storage = {"cache_dir": tmp_path / "cache", "storage_options": options}
        return list(sp.list_shards(f"{url}/{path}", **storage))

    return find


def read(shard, offset=1000, size=2_000_000):
    return bytes(Files([shard])[0].read(offset, size))


def gets(server):
    return [request for request in server.log if request.method == "GET"]


def test_ranges_and_streams(find):
    [shard] = find()
    assert shard.size == len(DATA)
    file, rng = Files([shard])[0], random.Random(1)
    for offset in [0, 8191, (1 << 20) - 1, len(DATA) - 1, len(DATA), *rng.sample(range(2**21), 9)]:
        size = min(rng.choice([0, 1, 9000, 1_100_000]), len(DATA) - offset)
        assert bytes(file.read(offset, size)) == DATA[offset : offset + size]
    assert not file.read(5, 5).flags.writeable
    with shard.open() as stream:
        assert b"".join(iter(lambda: stream.read(70_000), b"")) == DATA
        stream.seek(-10, os.SEEK_END)
        assert stream.read() == DATA[-10:]


def test_a_folder_is_found_through_its_manifest(find, server):
    assert find("set") == find("set/") == find("set/index.json")
    [shard] = find("set")
    assert not any(request.path == "/set/data" for request in server.log)
    assert read(shard) == DATA[1000:2_001_000]
    for name, message in [("gone", "gone was not found"), ("data", "manifest lists it with 10")]:
        write_mds_index(server.root / "set", {name: 10})
        with pytest.raises(DataError, match=message):
            read(find("set")[0], 0, 1)
    with pytest.raises(UsageError, match="cannot list a folder"):
        find("")


def test_a_manifest_without_sizes(find, server):
    write_saved_state(server.root / "set", "data")
    assert [shard.size for shard in find("set/state.json")] == [len(DATA)]
    write_saved_state(server.root / "set", "data", "gone")
    with pytest.raises(DataError, match="'gone', which is missing"):
        find("set/state.json")


def test_braces_and_odd_names(find, server):
    for name in ["é #1?%.x", "é #2?%.x", "empty"]:
        (server.root / "set" / name).write_text(name.removeprefix("empty"))
    write_saved_state(server.root / "set", "é #1?%.x", "é #2?%.x")
    for source in ("set/é %23{1..2}%3F%25.x", "set/state.json"):
        assert [Source(shard).read().decode() for shard in find(source)] == ["é #1?%.x", "é #2?%.x"]
    folder = numbered_mds(server.root / "mds", [2])  # its index knows a shard by the plain name
    (folder / "shard.00000.mds").rename(folder / "é #?%.mds")
    index = folder / "index.json"
    index.write_text(index.read_text().replace("shard.00000", "é #?%"))
    assert len(sp.open_dataset(find("mds/é %23%3F%25.mds"))) == 2
    for source in ("set/empty", "set/empty?sig=1"):
        with find(source)[0].open() as stream:
            assert stream.read() == b""


def test_passing_faults_are_retried(find, server):
    server.fail(503, "drop", method="HEAD")
    [shard] = find()
    server.fail(503, 429, "drop")
    assert read(shard) == DATA[1000:2_001_000]


@pytest.mark.parametrize("validators", [["ETag"], ["Last-Modified"], []])
def test_a_cut_stream_goes_on_from_its_offset(find, server, validators):
    server.validators = validators
    [shard] = find()
    server.fail("cut", "cut")
    assert read(shard) == DATA[1000:2_001_000]
    assert len(gets(server)) == 3
    assert server.fetched() < 2_100_000


def test_a_stalled_stream_times_out_and_goes_on(find, server):
    [shard] = find(options={**IMPATIENT, "client_options": {"read_timeout": "1s"}})
    server.fail("stall")
    assert read(shard) == DATA[1000:2_001_000]
    assert gets(server)[1].start > 0


def test_retries_are_bounded_and_a_later_read_recovers(find, server):
    [shard] = find()
    server.fault = lambda method, path: 503
    with pytest.raises(PipeError, match=rf"{server.url}/set/data.*503") as caught:
        read(shard)
    assert not isinstance(caught.value, DataError)  # on_error="skip" must not hide an outage
    assert len(gets(server)) == 4
    server.fail()
    assert read(shard) == DATA[1000:2_001_000]


@pytest.mark.parametrize("status", [401, 403, 404])
def test_refusals_fail_at_once(find, server, status):
    [shard] = find()
    server.fault = lambda method, path: status
    with pytest.raises(DataError, match=rf"/set/data.*{status}"):
        read(shard)
    assert len(gets(server)) == 1


def test_a_server_that_is_down(find):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(PipeError, match=f"{url}/set/data: the request failed"):
            find(url=url)


@pytest.mark.parametrize("fault", [403, 404, 500, "drop"])
def test_secrets_are_sent_but_never_shown(find, server, fault):
    [shard] = find("set?sig=hush", url=server.url.replace("//", "//me:hush@"))
    assert {request.query for request in server.log} == {"sig=hush"}
    assert "hush" not in repr(shard)
    server.fault = lambda method, path: fault
    with pytest.raises(PipeError, match=f"{server.url}/set/data") as caught:
        read(shard)
    assert "hush" not in "".join(traceback.format_exception(caught.value))


def test_a_new_signature_finds_the_same_cache(find, server):
    identities = [Source(find(f"set/data?{q}")[0]).identity for q in ("sig=1", "sig=2", "id=1")]
    assert identities[0] == identities[1] != identities[2]


def test_a_server_that_ignores_ranges(find, server):
    server.ranges = False
    with pytest.raises(PipeError, match="ignores Range"):
        read(find()[0])
    assert read(find()[0], 0, len(DATA)) == DATA


@pytest.mark.parametrize("validators", [["ETag"], ["Last-Modified"], []])
def test_a_changed_object_is_never_served_stale(find, server, validators):
    server.validators = validators
    [old] = find()
    assert read(old, 0, 10) == DATA[:10]
    (server.root / "set/data").write_bytes(DATA[::-1])
    os.utime(server.root / "set/data", (1e9, 1e9))
    [new] = find()
    assert read(new, 0, 10) == DATA[::-1][:10]
    assert Source(new).identity != Source(old).identity
    if validators:
        with pytest.raises(DataError, match="has changed since it was listed"):
            read(old)


def test_a_shard_of_a_manifest_keeps_its_first_version(find, server):
    shard = find("set")[0]
    assert read(shard, 0, 10) == DATA[:10]
    (server.root / "set/data").write_bytes(DATA[::-1])
    with pytest.raises(DataError, match="has changed"):
        read(pickle.loads(pickle.dumps(shard)))
    assert read(find("set")[0], 0, 10) == DATA[::-1][:10]


def check(shard, offset, identity):
    assert read(shard, offset, 100) == DATA[offset : offset + 100]
    assert Source(shard).identity == identity


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_children_read_after_the_parent_has(find, method):
    [shard] = find()
    for offset in (100_000, 200_000):
        check(shard, offset, identity := Source(shard).identity)
        context = multiprocessing.get_context(method)
        child = context.Process(target=check, args=(shard, 10 * offset, identity), daemon=True)
        child.start()
        child.join(100)
        assert child.exitcode == 0


def test_wrong_places(server, monkeypatch, tmp_path):
    with pytest.raises(UsageError, match="cannot be opened"):
        sp.list_shards("nonsense://bucket/x")
    with pytest.raises(UsageError, match="cannot be listed or written"):
        sp.write_paged([{"n": 1}], server.url)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = {"endpoint": server.url, "access_key_id": "a", "secret_access_key": "b", "typo": "c"}
    with pytest.raises(UsageError, match="typo"):
        sp.list_shards("s3://bucket/x", storage_options=options)


@pytest.mark.parametrize("name", ["refs%2Fconvert%2Fx", "a%2Bb%3D", "a+b=", "/twice"])
def test_urls_go_out_as_given(find, server, name):
    file = server.root / "set" / unquote(name).lstrip("/")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(DATA[:99])
    assert read(find(f"set/{name}?a=%2F+")[0], 0, 99) == DATA[:99]
    assert {request.target for request in server.log} == {f"/set/{name}?a=%2F+"}


@pytest.mark.parametrize("answer", [403, 404, 405, 500, 501, "drop", (200, {})])
def test_servers_without_head(find, server, answer):
    server.fault = lambda method, path: answer if method == "HEAD" else None
    assert read(find()[0]) == DATA[1000:2_001_000]
    assert find("set") == find("set/index.json")


def test_a_server_that_knows_head_is_believed_about_a_missing_file(find, server):
    find()
    assert find("set") and {request.path for request in gets(server)} == {"/set/index.json"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"client_options": {"read_timout": "1s"}}, "no 'read_timout'"),
        ({"client_options": {"default_headers": {"Authorization": "hush\n"}}}, "a line break"),
        ({"retry_config": {"retry_timeout": 3600}}, "retry_timeout .* must be a timedelta"),
        ({"retry_config": {"backoff": {"max_backoff": 1}}}, "max_backoff .* must be a timedelta"),
    ],
)
def test_wrong_options(find, options, message):
    with pytest.raises(UsageError, match=message) as caught:
        find(options=options)
    assert "hush" not in str(caught.value)


def test_a_redirect_is_remembered_and_gets_no_secret(find, server):
    with file_server(server.root) as front:
        front.fault = lambda method, path: (302, {"Location": server.url + path})
        [shard] = find(url=front.url.replace("//", "//me:hush@"))
        for offset in (0, 100_000, 200_000):
            assert read(shard, offset, 9) == DATA[offset : offset + 9]
        assert len(gets(front)) == 1
        server.fail(403)  # it has expired
        assert read(shard, 300_000, 9) == DATA[300_000:300_009]
        assert len(gets(front)) == 2
    assert {request.authorization for request in front.log} == {"Basic bWU6aHVzaA=="}
    assert {request.authorization for request in server.log} == {None}


def test_endless_redirects(find, server):
    server.fault = lambda method, path: (302, {"Location": path})
    with pytest.raises(PipeError, match="redirects over 10 times"):
        find()


def test_a_proxy_is_used(find, server):
    with proxy(server.url) as between:
        [shard] = find(options={"client_options": {"proxy_url": between.url}})
        assert read(shard, 0, 9) == DATA[:9]
    assert {request.target for request in between.log} == {f"{server.url}/set/data"}


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_tls(find, server, tmp_path, monkeypatch):
    pem = secured(secure := file_server(server.root), tmp_path).read_bytes()
    url = secure.url
    with secure:
        for client in ({}, {"allow_invalid_certificates": "false"}):
            with pytest.raises(PipeError, match="certificate is not trusted"):
                find(url=url, options={"client_options": client})
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))  # as the error advises
        assert find(url=url, options={})
        monkeypatch.undo()
        for client in ({"allow_invalid_certificates": True}, {"root_certificate": pem}):
            assert (
                read(find(url=url, options={"client_options": client})[0]) == DATA[1000:2_001_000]
            )
        secure.fault = lambda method, path: (302, {"Location": server.url + path})
        with pytest.raises(PipeError, match="which is not https"):
            find(url=url, options={"client_options": client})


class Tunnel(FileHandler):
    def do_CONNECT(self):
        self.server.log.append((self.path, self.headers["Proxy-Authorization"]))
        with socket.create_connection(("127.0.0.1", int(self.path.split(":")[1]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            ends = {self.connection: far, far: self.connection}
            while data := (end := select.select(ends, [], [])[0][0]).recv(1 << 16):
                ends[end].sendall(data)
        self.close_connection = True


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_tls_through_a_proxy(find, server, tmp_path, scheme):
    secure, between = file_server(server.root), file_server(server.root, Tunnel)
    client = {"root_certificate": secured(secure, tmp_path).read_bytes()}
    if scheme == "https":
        client["proxy_ca_certificate"] = secured(between, server.root).read_bytes()
        client["allow_invalid_certificates"] = True  # two authorities have the same name
    client["proxy_url"] = between.url.replace("//", "//me:hush@")
    with secure, between:
        [shard] = find(url=secure.url, options={**IMPATIENT, "client_options": client})
        assert read(shard) == DATA[1000:2_001_000]
    assert set(between.log) == {(secure.url.removeprefix("https://"), "Basic bWU6aHVzaA==")}
    assert {request.headers["Proxy-Authorization"] for request in secure.log} == {None}


def test_retry_after_is_honoured(find, server):
    [shard] = find()
    server.fail((429, {"Retry-After": "1"}))
    began = time.monotonic()
    assert read(shard) == DATA[1000:2_001_000]
    assert time.monotonic() - began >= 1
    server.fail((503, {"Retry-After": "Fri, 31 Dec 2100 23:59:59 GMT"}))
    with pytest.raises(PipeError, match="asks to wait"):
        read(shard, 2_500_000, 9)
