"""Requests to S3 and its likes. Only the fetcher process imports this.

They go through urllib3, as obstore hides the headers of a refusal, cannot see an upload
advance, and alters keys. obstore serves only the options that are not known here.
"""

import contextlib
import functools
import hashlib
import os
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_plus, urlencode
from xml.etree import ElementTree

from ...errors import PipeError, UsageError
from . import aws, web
from .client import Client, body_of, status_of
from .objects import Facts, MissingError, Object, Sink, missing, options_of, refused, version_of
from .retry import Unavailable, retried

_KNOWN = re.compile(
    r"access_key_id|secret_access_key|session_token|credential_provider|skip_signature|endpoint"
    r"|region|request_payer|unsigned_payload|virtual_hosted_style_request|conditional_put"
    r"|client_options|retry_config|check_versions|allow_http|copy_if_not_exists|disable_\w+"
)
_OBSTORE_VARIABLES = ("SERVER_SIDE_ENCRYPTION", "S3_EXPRESS", "CHECKSUM_ALGORITHM")
_PASSING = ("RequestTimeout", "ConditionalRequestConflict", "OperationAborted", "IncompleteBody")
_EXPIRED = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
_opening = threading.Lock()


@functools.lru_cache(32)
def serves(options: bytes) -> bool:
    """Whether these options, and the environment, need nothing that only obstore does."""
    variables = (os.environ.get(f"AWS_{name}") for name in _OBSTORE_VARIABLES)
    return all(map(_KNOWN.fullmatch, aws.canonical(options_of(options)))) and not any(variables)


def stat(url: str, options: bytes) -> Facts | None:
    """The facts of the file at `url`, or None if there is none."""
    bucket, key = _open(url, options)
    with contextlib.suppress(MissingError):
        return web.facts_of(bucket.ask("HEAD", url, key)[0], url) if key else None
    return None


def list_folder(url: str, options: bytes, deep: bool = False) -> dict[str, Facts]:
    """The files in the folder, or with `deep` all below it, by relative name."""
    bucket, key = _open(url, options)
    prefix, files, tokens = f"{key}/" * bool(key), {}, set()
    query = {"list-type": "2", "encoding-type": "url", "prefix": prefix}
    query |= {} if deep else {"delimiter": "/"}
    while True:
        try:
            page = ElementTree.fromstring(bucket.ask("GET", url, "", query=query)[1])
            if not page.tag.endswith(("ListBucketResult", "ListObjectsV2Result")):
                raise ValueError(page.tag)
            decode = unquote_plus if page.findtext("{*}EncodingType") == "url" else str
            for entry in page.iterfind("{*}Contents"):
                told = {part.tag.rpartition("}")[2]: part.text or "" for part in entry}
                name = decode(told["Key"]).removeprefix(prefix)
                if name and not name.endswith("/"):  # consoles mark a folder with such a key
                    # Without an ETag, the version is asked when the file is read.
                    files[name] = int(told["Size"]), version_of(told.get("ETag")) or None
            token = page.findtext("{*}NextContinuationToken")
            if not token and page.findtext("{*}IsTruncated") != "true":
                return files
            if not token or token in tokens:
                raise ValueError("a page does not lead to the next")
        except (ElementTree.ParseError, KeyError, ValueError) as error:
            raise PipeError(
                f"{url}: the answer is not a listing of a bucket ({error}). Check the endpoint."
            ) from None
        tokens.add(token)
        query["continuation-token"] = token


def download(wanted: Object, start: int, stop: int, sink: Sink) -> None:
    bucket, key = _open(wanted.url, wanted.options)
    get = functools.partial(bucket.send, "GET", wanted.url, key)
    web.receive(wanted, start, stop, sink, get, wanted.url)


def read(url: str, options: bytes) -> bytes | None:
    bucket, key = _open(url, options)
    with contextlib.suppress(MissingError):
        return bucket.ask("GET", url, key)[1]
    return None


def put(url: str, options: bytes, data: bytes | Path, exclusive: bool) -> bool | None:
    """Whether it was stored, or None if the store cannot make a write `exclusive`."""
    bucket, key = _open(url, options)
    if exclusive and bucket.unconditional:
        return None
    if bucket.account.flag("unsigned_payload"):
        digest = "UNSIGNED-PAYLOAD"
    elif isinstance(data, Path):
        with data.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    else:
        digest = hashlib.sha256(data).hexdigest()
    try:
        bucket.ask("PUT", url, key, {"if-none-match": "*"} if exclusive else {}, data, digest)
    except _Failed as error:
        if exclusive and error.status in (304, 409, 412):
            return False
        if exclusive and error.status in (400, 501):  # any other cause will show again
            return None
        raise
    return True


def delete(url: str, options: bytes) -> None:
    bucket, key = _open(url, options)
    with contextlib.suppress(MissingError):
        bucket.ask("DELETE", url, key)


class _Failed(PipeError):
    status = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return PipeError, self.args


class _Bucket:
    def __init__(self, name: str, options: bytes) -> None:
        self._options = given = aws.canonical(options_of(options))
        self.account = account = aws.Account(name, given)
        conditional = given.get("conditional_put", os.environ.get("AWS_CONDITIONAL_PUT"))
        self.unconditional = conditional == "disabled"
        self._headers = (
            {"x-amz-request-payer": "requester"} if account.flag("request_payer") else {}
        )
        self._move_to(account.region)

    def _move_to(self, region: str) -> None:
        address = re.sub(
            r"^(https://[^/]*):443\b|^(http://[^/]*):80\b", r"\1\2", self.account.address(region)
        )
        options = {"ca_file": self.account.ca_file, **self._options.get("client_options", {})}
        self._place = region, address, Client(address, options)

    def ask(self, method: str, url: str, key: str, *more: Any, **named: Any) -> tuple[Any, bytes]:
        """The answer and its body, after any retries."""

        def attempt() -> tuple[Any, bytes]:
            answer = self.send(method, url, key, *more, **named)
            return answer, body_of(answer)

        return retried(attempt, url, self._options.get("retry_config", {}))

    def send(
        self,
        method: str,
        url: str,
        key: str,
        headers: Mapping[str, str] | None = None,
        body: bytes | Path | None = None,
        digest: str = aws.EMPTY,
        query: Mapping[str, str] | None = None,
    ) -> Any:
        """One try, in the region that the bucket says it is in. A refusal is raised."""
        target = f"?{urlencode(sorted(query.items()), quote_via=quote)}" if query else ""
        for may_move in (True, False):
            region, address, client = self._place
            address += f"/{quote(key)}{target}" if key or address.count("/") == 2 else target
            sent = {**client.headers, **self._headers, **(headers or {})}
            if keys := self.account.keys():
                sent = aws.signed(keys, region, method, address, sent, digest)
            answer = client.send(method, address, sent, body)
            if answer.status < 300 or answer.status == 416:
                return answer
            text = body_of(answer).decode(errors="replace")
            told = answer.headers.get("x-amz-bucket-region") or _element("Region", text)
            if not (may_move and told != region and re.fullmatch("[a-z0-9-]+", told)):
                break
            with _opening:
                if self._place[0] != told:
                    self._move_to(told)
        raise _error(answer, _element("Code", text), url)


def _element(name: str, text: str) -> str:
    """One word of an error's body. The rest may repeat a signature or a token."""
    return found[1] if (found := re.search(rf"<{name}>([\w.-]{{1,60}})<", text)) else ""


def _error(answer: Any, code: str, url: str) -> Exception:
    cause = status_of(answer) + f", {code}" * bool(code)
    if code in _PASSING:
        return Unavailable(cause)
    if answer.status == 404:
        return missing(url)
    if answer.status in (401, 403) or code in _EXPIRED:
        return refused(url, cause)
    fix = "Write smaller shards" if code == "EntityTooLarge" else "Check the address and the region"
    error = _Failed(f"{url}: the request failed ({cause}). {fix}.")
    error.status = answer.status
    return error


def _open(url: str, options: bytes) -> tuple[_Bucket, str]:
    _, _, name, key = f"{url}/".split("/", 3)
    with _opening:
        return _bucket(name, options), key.strip("/")


@functools.lru_cache(32)
def _bucket(name: str, options: bytes) -> _Bucket:
    try:
        return _Bucket(name, options)
    except PipeError:
        raise
    except Exception as error:
        raise UsageError(
            f"s3://{name} cannot be opened: {error!s:.300}. Check its name, the storage_options "
            "and the AWS profile."
        ) from None
