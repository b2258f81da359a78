"""Buckets on loopback: what goes on the wire, outages, odd listings and poor stores."""

import base64
import hashlib
import json
import os
import re
import shutil
import socket
import time
from datetime import UTC, datetime, timedelta
from urllib.parse import quote_plus

import numpy as np
import pytest
from support.servers import BucketHandler, file_server, s3_options, secured

import shardpipes as sp
from shardpipes import extend

DATA = bytes(range(256)) * 100
BRIEF = timedelta(milliseconds=1)
QUICK = {"retry_config": {"backoff": {"init_backoff": BRIEF, "max_backoff": BRIEF, "base": 2}}}


class Handler(BucketHandler):
    """Answers the paths, or the queries, in the server's `texts` with those."""

    def answer(self, path, sent):
        for part, (status, text) in self.server.texts.items():
            if part in self.path:
                return status, {"Content-Length": str(len(text.encode()))}, text.encode()
        return super().answer(path, sent)


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "www/bucket").mkdir(parents=True)
    (tmp_path / "www/bucket/data").write_bytes(DATA)
    for name in list(os.environ):
        if re.match("AWS_|GOOGLE_|AZURE_|IDENTITY_|.*_PROXY", name.upper()):
            monkeypatch.delenv(name)
    with file_server(tmp_path / "www", Handler) as server:
        server.texts = {}
        # Should an address go wrong, the proxy keeps the request from a real cloud.
        setenv(monkeypatch, HTTPS_PROXY=server.url, HTTP_PROXY=server.url, NO_PROXY="127.0.0.1")
        setenv(monkeypatch, HOME=tmp_path, SHARDPIPES_CACHE_DIR=tmp_path / "cache")
        setenv(monkeypatch, AWS_EC2_METADATA_DISABLED="true")
        yield server


def setenv(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


def profile(home, **settings):
    (home / ".aws").mkdir()
    settings = {"aws_access_key_id": "profile", "aws_secret_access_key": "s", **settings}
    lines = [f"{name} = {value}" for name, value in settings.items()]
    (home / ".aws/config").write_text("\n".join(["[default]", *lines]))


def read(url="s3://bucket/data", **options):
    with sp.list_shards(url, storage_options=options).peek().open() as stream:
        return stream.read()


def write(url="s3://bucket/set", size=5, **options):
    """Three uploads: the marker of the write, one shard and the manifest."""
    return sp.write_paged({"x": np.arange(size)}, url, storage_options=options).finished


def written(source, **storage):
    return sp.list_shards(source, **storage).read_paged().batch(1 << 20).peek()["x"].tolist()


def gs_options(url):
    return {"base_url": url, "credential_provider": lambda: {"token": "dummy", "expires_at": None}}


def senders(server):
    """The key, region and token of the requests to the bucket since the last call."""
    found = {
        (
            *re.search(r"=(.*?)/\d+/(.*?)/", r.authorization).groups(),
            r.headers["x-amz-security-token"],
        )
        for r in server.log
        if r.path.startswith("/bucket")
    }
    server.log.clear()
    return found


def test_options_come_first_and_get_no_token_of_the_environment(server, monkeypatch):
    setenv(monkeypatch, AWS_ACCESS_KEY_ID="env", AWS_SECRET_ACCESS_KEY="s", AWS_SESSION_TOKEN="t")
    with file_server(server.root) as other:
        setenv(monkeypatch, AWS_ENDPOINT_URL_S3=other.url, AWS_REGION="eu-west-1")
        assert read(**s3_options(server.url)) == DATA
        assert senders(server) == {("dummy-key", "us-east-1", None)} and not other.log
        assert read() == DATA
        assert senders(other) == {("env", "eu-west-1", "t")}
    assert read(aws_endpoint_url=server.url, skip_signature=True) == DATA
    assert {(r.authorization, r.headers["x-amz-security-token"]) for r in server.log} == {
        (None, None)
    }
    with pytest.raises(sp.UsageError, match="only part of the credentials"):
        read(endpoint=server.url, token="mine")


def test_a_key_in_the_options_takes_only_its_own_secret_from_the_environment(server, monkeypatch):
    setenv(monkeypatch, AWS_SECRET_ACCESS_KEY="s")
    assert read(endpoint=server.url, access_key_id="mine") == DATA
    assert senders(server) == {("mine", "us-east-1", None)}
    setenv(monkeypatch, AWS_ACCESS_KEY_ID="env", AWS_SESSION_TOKEN="t")
    with pytest.raises(sp.UsageError, match="only part of the credentials"):
        read(endpoint=server.url, access_key_id="mine")


def test_an_endpoint_without_a_scheme(server):
    with pytest.raises(sp.UsageError, match="must start with https://"):
        read(**s3_options(server.url.removeprefix("http://")))


def test_variables_come_before_the_profile(server, monkeypatch, tmp_path):
    profile(tmp_path, region="ap-south-1", endpoint_url=server.url, aws_session_token="its own")
    setenv(monkeypatch, AWS_REGION="eu-west-1", AWS_SESSION_TOKEN="stray")
    assert read() == DATA
    assert senders(server) == {("profile", "eu-west-1", "its own")}
    monkeypatch.delenv("AWS_REGION"), monkeypatch.delenv("AWS_SESSION_TOKEN")
    setenv(monkeypatch, AWS_ACCESS_KEY_ID="env", AWS_SECRET_ACCESS_KEY="s")
    assert read() == DATA
    assert senders(server) == {("env", "ap-south-1", None)}


def test_a_container_gets_its_keys_without_a_token_file(server, monkeypatch):
    with pytest.raises(sp.UsageError, match="no AWS credentials"):
        read(endpoint=server.url)
    keys = {"AccessKeyId": "task", "SecretAccessKey": "s", "Token": "t"}
    server.texts["/role"] = 200, json.dumps({**keys, "Expiration": "2100-01-01T00:00:00Z"})
    setenv(monkeypatch, AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{server.url}/role")
    setenv(monkeypatch, AWS_CONTAINER_AUTHORIZATION_TOKEN="pass")
    assert read(endpoint=server.url) == DATA
    assert [r.authorization for r in server.log if r.path == "/role"] == ["pass"]
    assert senders(server) == {("task", "us-east-1", "t")}


@pytest.mark.parametrize(("minutes", "renewed"), [(60, False), (1, True)])
def test_a_provider_is_asked_again_when_its_keys_expire(server, minutes, renewed):
    numbers = iter(map(str, range(99)))

    async def provider():
        expiry = datetime.now(UTC) + timedelta(minutes=minutes)
        return {"access_key_id": next(numbers), "secret_access_key": "s", "expires_at": expiry}

    assert read(endpoint=server.url, credential_provider=provider) == DATA
    assert len(senders(server)) == 1 + renewed


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_the_certificates_of_aws_ca_bundle(server, monkeypatch, tmp_path):
    certificate = secured(secure := file_server(server.root), tmp_path)
    with secure:
        with pytest.raises(sp.PipeError, match=r"not trusted.*AWS_CA_BUNDLE"):
            read(**s3_options(secure.url))
        setenv(monkeypatch, AWS_CA_BUNDLE=certificate)
        assert read(**s3_options(secure.url)) == DATA


class Regional(BucketHandler):
    """A bucket in eu-north-1, which refuses as Amazon does: HEAD of a key is told no region."""

    def answer(self, path, sent):
        told = {"x-amz-bucket-region": "eu-north-1", "Content-Length": "0"}
        if "/eu-north-1/" in self.headers.get("Authorization", ""):
            status, headers, body = super().answer(path, sent)
            return status, told | headers, body
        if self.server.is_new:
            return 307, {**told, "Location": self.server.url + self.path}, b""
        if self.command == "HEAD":
            return 400, told if path == "/bucket" else {"Content-Length": "0"}, b""
        return 301, told, b""


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize("url", ["s3://bucket/data", "s3://bucket/*"])
def test_a_bucket_is_followed_to_its_region(server, url, is_new):
    with file_server(server.root, Regional) as regional:
        regional.is_new = is_new
        assert read(url, **s3_options(regional.url)) == DATA
        assert sum("/us-east-1/" in request.authorization for request in regional.log) <= 2


def test_an_endpoint_that_holds_the_name_of_its_bucket(server):
    options = s3_options(f"{server.url}/bucket") | {"virtual_hosted_style_request": True}
    assert read("s3://name/data", **options) == DATA


@pytest.mark.parametrize(
    ("options", "header", "value", "methods"),
    [
        ({}, "content-md5", hashlib.md5, "PUT"),
        ({"checksum_algorithm": "sha256"}, "x-amz-checksum-sha256", hashlib.sha256, "PUT"),
        ({"unsigned_payload": True}, "x-amz-content-sha256", "UNSIGNED-PAYLOAD", "GET PUT"),
        ({"request_payer": "requester"}, "x-amz-request-payer", "requester", "GET PUT"),
        ({"sse_kms_key_id": "k"}, "x-amz-server-side-encryption-aws-kms-key-id", "k", "PUT"),
        (
            {"server_side_encryption": "sse-c", "sse_customer_key_base64": "aHVzaA=="},
            *("x-amz-server-side-encryption-customer-key", "aHVzaA==", "GET PUT"),
        ),
    ],
)
def test_options_reach_the_wire(server, options, header, value, methods):
    options = {"aws_server_side_encryption": "aws:kms", **s3_options(server.url), **options}
    assert write(**options) and written("s3://bucket/set", storage_options=options) == [*range(5)]
    if callable(value):
        [shard] = server.root.glob("bucket/set/*.pages")
        value = base64.b64encode(value(shard.read_bytes()).digest()).decode()
    sent = [r for r in server.log if r.path.endswith(".pages")]
    told = {r.method for r in sent if r.headers.get(header, "").startswith(value)}
    assert told == set(methods.split())


def test_a_role_that_the_options_name(server, tmp_path):
    (tmp_path / "identity").write_text("somebody")
    keys = {"AccessKeyId": "role", "SecretAccessKey": "s", "SessionToken": "t"}
    text = "".join(
        f"<{n}>{v}</{n}>" for n, v in (keys | {"Expiration": "2100-01-01T00:00:00Z"}).items()
    )
    for tag in ("Credentials", "AssumeRoleWithWebIdentityResult", "Response"):
        text = f"<{tag}>{text}</{tag}>"
    server.texts["/sts"] = 200, text
    role = {"role_arn": "arn:aws:iam::1:role/reader", "sts_endpoint": f"{server.url}/sts"}
    identity = str(tmp_path / "identity")
    assert read(endpoint=server.url, web_identity_token_file=identity, **role) == DATA
    assert senders(server) == {("role", "us-east-1", "t")}


def test_a_redirect_gets_no_signature_or_token(server):
    with file_server(server.root) as front:
        front.fault = lambda method, path: (307, {"Location": server.url + path})
        assert read(**s3_options(front.url), session_token="t") == DATA
    assert {(r.authorization, r.headers["x-amz-security-token"]) for r in server.log} == {
        (None, None)
    }


def test_signatures_fit_what_is_sent(server):
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    options = {**s3_options(server.url), "session_token": "t", "request_payer": True}
    options["client_options"] = {"default_headers": {"X-Amz-Meta-A": b"1"}}
    assert write("s3://bucket/é +%20=&~", **options)
    assert written(server.root / "bucket/é +%20=&~") == [*range(5)]
    assert {"GET", "PUT"} <= {r.method for r in server.log} and any(r.query for r in server.log)
    (server.root / "bucket/é +%20=&~/a b").write_bytes(DATA)
    before = len(server.log)
    signer = S3SigV4Auth(Credentials("dummy-key", "dummy-secret", "t"), "s3", "us-east-1")
    shard = sp.list_shards("s3://bucket/é +%20=&~/a b", storage_options=options).peek()
    for offset in (0, 20_000):  # the second range goes under the signature of the first
        assert extend.Source(shard).read_at(offset, 9).tobytes() == DATA[offset : offset + 9]
    assert len(server.log) == before + 3
    for sent in server.log:
        names, signature = re.search("Headers=(.*), Signature=(.*)", sent.authorization).groups()
        assert {name for name in sent.headers if name.startswith("x-amz")} < {*names.split(";")}
        headers = {name: sent.headers[name] for name in names.split(";")}
        request = AWSRequest(sent.method, server.url + sent.target, headers)
        request.context["timestamp"] = headers["x-amz-date"]
        text = signer.string_to_sign(request, signer.canonical_request(request))
        assert signer.signature(text, request) == signature


@pytest.mark.parametrize("fault", [503, "drop"])
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_listing_reading_and_writing_outlast_faults(server, fault, scheme):
    options = {**(s3_options(server.url) if scheme == "s3" else gs_options(server.url)), **QUICK}
    for method, needed, act in [
        ("GET", 1, lambda: names(f"{scheme}://bucket/*", **options) == ["data"]),
        ("GET", 1, lambda: read(f"{scheme}://bucket/data", **options) == DATA),
        ("PUT", 3, lambda: write(f"{scheme}://bucket/set", **options)),
    ]:
        server.log.clear()
        server.fail(*[fault] * 20, method=method)
        assert act() and sum(request.method == method for request in server.log) == 20 + needed
    assert written(server.root / "bucket/set") == [*range(5)]


def test_a_cut_body_from_google_goes_on_from_its_offset(server):
    (server.root / "bucket/data").write_bytes(100 * DATA)
    server.fail("cut")
    options = gs_options(server.url) | QUICK
    assert read("gs://bucket/data", **options) == 100 * DATA
    assert server.fetched() < 140 * len(DATA)


def test_a_bucket_is_left_alone_as_long_as_it_asks(server, capfd):
    options = s3_options(server.url)
    server.fail((503, {"Retry-After": "3"}), method="PUT")
    began = time.monotonic()
    assert write(**options) and time.monotonic() - began >= 3
    said = capfd.readouterr().err
    assert (
        "s3://bucket/set/paged-unfinished.json is unavailable (status code: 503" in said
        and "answers again" in said
    )
    server.fail((429, {"Retry-After": "9999"}))
    with pytest.raises(sp.PipeError, match="asks to wait 9999 s"):
        names("s3://bucket/*", **options)


class SlowReceiver(BucketHandler):
    def receive(self, size):
        if not (size and self.path.endswith(".pages")):
            return super().receive(size)
        self.server.uploads += 1
        parts = []
        while size and (part := self.rfile.read(min(size, 32 << 10))):
            parts.append(part)
            size -= len(part)
            self.server.closing.wait(next(self.server.pauses, 0.02))
        return b"".join(parts)


@pytest.mark.parametrize(("pauses", "uploads"), [([], 1), ([60], 2)], ids=["slow", "stalled"])
def test_an_upload_times_out_only_when_it_stops(server, pauses, uploads):
    slow = file_server(server.root, SlowReceiver)
    slow.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 << 10)
    slow.pauses, slow.uploads = iter(pauses), 0
    with slow:
        options = {**s3_options(slow.url), "client_options": {"read_timeout": "1s"}}
        assert write(size=480_000, **options)
        assert written(server.root / "bucket/set") == [*range(480_000)]
        assert slow.uploads == uploads


def page(*keys, more=""):
    """A page of a listing that has no ETags. Only the key `data` is not empty."""
    entries = (
        f"<Contents><Key>{quote_plus(key, '/')}</Key><Size>{len(DATA) * (key == 'data')}</Size>"
        "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
        for key in keys
    )
    more = (
        more
        and f"<IsTruncated>true</IsTruncated><NextContinuationToken>{more}</NextContinuationToken>"
    )
    return 200, (
        '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
        f"<EncodingType>url</EncodingType>{''.join(entries)}{more}</ListBucketResult>"
    )


def names(url, **options):
    return [shard.path.split("/", 3)[3] for shard in sp.list_shards(url, storage_options=options)]


def test_odd_keys_in_a_listing(server):
    server.texts = {
        "token=a%2Fb": page("d/x/", "d/é +.tar"),
        "list-type": page("d/", "logs//x", "d/a.tar", more="a/b"),
    }
    assert names("s3://bucket/**/*.tar", **s3_options(server.url)) == ["d/a.tar", "d/é +.tar"]
    assert names("s3://bucket/*/*", **s3_options(server.url)) == ["d/a.tar", "d/é +.tar"]
    for wrong in (page(more="again"), (200, "<List")):
        server.texts = {"list-type": wrong}
        with pytest.raises(sp.PipeError, match="not that of a bucket"):
            names("s3://bucket/*", **s3_options(server.url))


def test_a_folder_marker_is_no_shard_and_a_listing_needs_no_etags(server):
    server.texts["list-type"] = page("data", "x/")
    assert names("s3://bucket/**", **s3_options(server.url)) == ["data"]
    assert read("s3://bucket/*", **s3_options(server.url)) == DATA


def test_a_store_whose_etags_differ_for_the_same_bytes(server):
    server.fault = lambda method, path: os.utime(server.root / "bucket/data", (0, len(server.log)))
    with pytest.raises(sp.DataError, match=r"another ETag.*check_versions"):
        read(**s3_options(server.url))
    for url in ("s3://bucket/data", "s3://bucket/*", f"{server.url}/bucket/data"):
        assert read(url, **s3_options(server.url), check_versions=False) == DATA


class Unconditional(BucketHandler):
    def answer(self, path, sent):
        if "If-None-Match" in self.headers:
            return 501, {"Content-Length": "0"}, b""
        return super().answer(path, sent)


@pytest.mark.parametrize("told", [{}, {"conditional_put": "disabled"}])
def test_a_store_without_conditional_writes(server, told):
    with file_server(server.root, Unconditional) as poor:
        options = {**s3_options(poor.url), **told}
        assert sp.write_paged(
            {"x": np.arange(5)}, "s3://bucket/set", storage_options=options
        ).finished
    assert [sample["x"] for sample in sp.open_dataset(server.root / "bucket/set")] == list(range(5))
    assert any("If-None-Match" in request.headers for request in poor.log) == (not told)


@pytest.mark.parametrize("told", [{}, {"conditional_put": "disabled"}])
def test_without_conditional_writes_a_rivals_marker_is_kept(server, told, tmp_path):
    sp.write_paged({"x": np.arange(999)}, tmp_path / "rival", shard_bytes=800, part=(0, 2))
    rival = (tmp_path / "rival/paged-unfinished.json").read_bytes()
    marker = server.root / "bucket/set/paged-unfinished.json"

    class Overtaken(Unconditional):
        def answer(self, path, sent):
            answer = super().answer(path, sent)
            if path.endswith(marker.name) and answer[0] == 404:
                marker.parent.mkdir(exist_ok=True)
                marker.write_bytes(rival)
            return answer

    with (
        file_server(server.root, Overtaken) as poor,
        pytest.raises(sp.UsageError, match="other input"),
    ):
        write(**s3_options(poor.url), **told)
    assert marker.read_bytes() == rival


def test_a_google_federation(server, monkeypatch, tmp_path):
    pytest.importorskip("google.auth")
    (tmp_path / "subject").write_text("who")
    login = {
        "type": "external_account",
        "audience": "//iam.invalid/pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{server.url}/exchange",
        "credential_source": {"file": str(tmp_path / "subject")},
    }
    (tmp_path / "login.json").write_text(json.dumps(login))
    setenv(monkeypatch, GOOGLE_APPLICATION_CREDENTIALS=tmp_path / "login.json")
    server.texts["/exchange"] = 200, json.dumps({"access_token": "federated", "expires_in": 3600})
    for options, sent in [({}, "Bearer federated"), ({"skip_signature": True}, None)]:
        server.log.clear()
        assert read("gs://bucket/data", base_url=server.url, **options) == DATA
        assert {r.authorization for r in server.log if r.path == "/bucket/data"} == {sent}


def test_an_azure_connection_string(server, monkeypatch):
    text = f"AccountName=me;AccountKey=aHVzaA==;BlobEndpoint={server.url};"
    setenv(monkeypatch, AZURE_STORAGE_CONNECTION_STRING=text)
    assert read("az://bucket/data") == DATA
    assert {request.authorization.partition(":")[0] for request in server.log} == {"SharedKey me"}
