"""S3 and compatible stores, through botocore. Only the fetcher process imports this.

botocore builds, signs and parses each request, and `Client` carries it. So timeouts, proxies and
`Retry-After` are those of any web server.
"""

import base64
import contextlib
import hashlib
import io
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..._util.wording import option
from ...errors import PipeError, UsageError
from .aws import Account, botocore
from .client import Client, body_of, finish, urllib3
from .objects import (
    Object,
    RefusedError,
    SizeAndVersion,
    is_on,
    missing,
    options_of,
    refused,
    version_of,
)
from .retry import Unavailable, retried
from .web import MOST_ADDRESSES, parts_of, range_of

_PASSING = (
    *("RequestTimeout", "ConditionalRequestConflict", "OperationAborted", "IncompleteBody"),
    *("InternalError", "SlowDown"),  # these may come in the body of a 200
)
_EXPIRED = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
_SIGNED_SECONDS = 240  # S3 takes a signature for 15 minutes


class _Signed(NamedTuple):
    """A signed request for a whole object. `Range` is not signed, so it can fetch any part."""

    url: str
    headers: dict[str, str]
    until: float


class _Failed(PipeError):
    status = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return PipeError, self.args


class S3Store:
    def __init__(self, root: str, options: bytes) -> None:
        self._root, self._options, self._had_keys = root, options, False
        try:
            self._account = account = Account(root.partition("//")[2], options_of(options))
            with self._logging_in():
                self._credentials = account.credentials()
            self._s3 = account.client(signed=self._credentials is not None)
        except (botocore.exceptions.BotoCoreError, ValueError) as error:
            raise self._cannot_open(error) from None
        given = account.options.get("client_options", {})
        self._client = Client({"ca_file": account.ca_file, **given})
        self._signed: dict[str, _Signed] = {}
        self._download = threading.local()
        self._s3.meta.events.register("before-sign.s3", self._complete)
        self._s3.meta.events.register("before-send.s3", self._send)
        self._s3.list_objects_v2 = self._list_page(self._s3.list_objects_v2)  # for its paginator

    def stat(self, url: str) -> SizeAndVersion:
        if not _key(url):
            raise missing(url)
        found = self._call("head_object", url)
        if "ContentLength" not in found:
            raise PipeError(f"{url}: the server does not tell its size. Check the endpoint.")
        date = found.get("LastModified")
        return found["ContentLength"], version_of(found.get("ETag"), date and int(date.timestamp()))

    def list(self, url: str, deep: bool) -> dict[str, SizeAndVersion]:
        prefix, files = f"{_key(url)}/".lstrip("/"), {}
        arguments = self._account.arguments("list_objects_v2") | (
            {} if deep else {"Delimiter": "/"}
        )
        try:
            pages = self._s3.get_paginator("list_objects_v2").paginate(Prefix=prefix, **arguments)
            for page in pages:
                if page.get("IsTruncated") and not page.get("NextContinuationToken"):
                    raise KeyError("NextContinuationToken")
                for entry in page.get("Contents", ()):
                    name = entry["Key"].removeprefix(prefix)
                    if name and not name.endswith("/"):  # consoles mark a folder with such a key
                        # Without an ETag, the version is asked when the file is read.
                        files[name] = entry["Size"], version_of(entry.get("ETag")) or None
        except (botocore.exceptions.PaginationError, KeyError):
            raise _not_s3(url) from None
        return files

    def _list_page(self, method: Any) -> Any:
        def page(**arguments: Any) -> Any:
            url = f"{self._root}/{arguments['Prefix']}".rstrip("/")
            return retried(lambda: self._try(method, url, arguments), url, self._options)

        return page

    def get(self, wanted: Object, start: int, stop: int) -> Iterator[bytes]:
        """Read a range. Reuse the last signed request, since botocore costs more than the rest."""
        headers, signed = range_of(wanted, start, stop), self._signed.get(wanted.url)
        if signed and time.monotonic() < signed.until:
            answer = self._client.send("GET", signed.url, signed.headers | headers, follow=_is_web)
            if answer.status < 300:
                return parts_of(answer, wanted, start, stop)
            finish(answer)
        download = self._download
        download.headers = headers
        try:
            self._call("get_object", wanted.url)
        finally:
            download.headers = None
        if len(self._signed) > MOST_ADDRESSES:
            self._signed.clear()
        self._signed[wanted.url] = download.signed
        return parts_of(vars(download).pop("answer"), wanted, start, stop)

    def read(self, url: str) -> bytes:
        return bytes(self._call("get_object", url)["Body"].read())

    def put(self, url: str, data: bytes | Path, exclusive: bool) -> bool | None:
        if exclusive and self._account.setting("conditional_put") == "disabled":
            return None
        arguments = {"IfNoneMatch": "*"} if exclusive else {}
        with data.open("rb") if isinstance(data, Path) else io.BytesIO(data) as body:
            # A bucket with Object Lock demands a checksum, and all S3-compatible stores accept MD5.
            sha = str(self._account.setting("checksum_algorithm")).lower() == "sha256"
            name, algorithm = ("ChecksumSHA256", "sha256") if sha else ("ContentMD5", "md5")
            digest = hashlib.file_digest(
                body, lambda: hashlib.new(algorithm, usedforsecurity=False)
            )
            arguments[name] = base64.b64encode(digest.digest()).decode()
            body.seek(0)
            try:
                self._call("put_object", url, Body=body, **arguments)
            except _Failed as error:
                if exclusive and error.status in (304, 409, 412):
                    return False
                # If the cause is not the condition, the retry without it will raise.
                if exclusive and error.status in (400, 501):
                    return None
                raise
        return True

    def delete(self, url: str) -> None:
        self._call("delete_object", url)

    def _call(self, operation: str, url: str, **arguments: Any) -> Any:
        arguments |= {"Key": _key(url), **self._account.arguments(operation)}
        return self._try(getattr(self._s3, operation), url, arguments)

    def _try(self, method: Any, url: str, arguments: dict[str, Any]) -> Any:
        """Make one botocore call. Reword its errors, since they may repeat a signature."""
        if self._credentials:
            with self._logging_in():
                self._credentials.get_frozen_credentials()
            self._had_keys = True
        try:
            return method(**arguments)
        except botocore.exceptions.ClientError as error:
            raise _reworded(error.response, url) from None
        except botocore.parsers.ResponseParserError:
            raise _not_s3(url) from None
        except botocore.exceptions.BotoCoreError as error:
            raise self._cannot_open(error) from None

    @contextlib.contextmanager
    def _logging_in(self) -> Iterator[None]:
        try:
            yield
        except PipeError:
            raise
        except Exception as error:
            cause = f"no credentials: {type(error).__name__}: {error!s:.200}"
            if self._had_keys or "Connect" in cause:  # the credentials' server has outages too
                raise Unavailable(cause, absent=not self._had_keys) from None
            raise RefusedError(f"{self._root}: {cause}. Log in again.") from None

    def _cannot_open(self, error: Exception) -> UsageError:
        cause = str(error).removeprefix(f"{self._root}: ").rstrip(".")
        return UsageError(
            f"{self._root} cannot be opened: {cause:.300}. Check its name, the "
            f"{option('storage_options')} and the AWS profile."
        )

    def _complete(self, request: Any, **_: Any) -> None:
        """Add the user's headers and fix the URL, before a request is signed."""
        for name, value in self._client.headers.items():
            if name not in request.headers:
                request.headers[name] = value
        account, endpoint = self._account, self._s3.meta.endpoint_url.rstrip("/")
        is_own = account.endpoint or ".amazonaws." not in endpoint
        if is_own and is_on(account.setting("virtual_hosted_style_request")):
            # The endpoint holds the bucket's name.
            request.url = request.url.replace(f"{endpoint}/{account.bucket}", endpoint, 1)

    def _send(self, request: Any, event_name: str, **_: Any) -> Any:
        """Send a request for botocore. The body of a download is left unread, for `get`."""
        headers = {
            name.lower(): value.decode("latin-1") if isinstance(value, bytes) else value
            for name, value in request.headers.items()
            if name.lower() not in ("expect", "user-agent")
        }
        download = self._download
        wanted = getattr(download, "headers", None) if event_name.endswith(".GetObject") else None
        sent = headers | (wanted or {})
        answer = self._client.send(request.method, request.url, sent, request.body, _is_web)
        if wanted is not None and (answer.status < 300 or answer.status == 416):
            until = time.monotonic() + _SIGNED_SECONDS
            download.answer, download.signed = answer, _Signed(request.url, headers, until)
            status, told, body = 200, {}, b""
        else:
            status, told, body = answer.status, answer.headers, body_of(answer)
        raw = urllib3.HTTPResponse(io.BytesIO(body), preload_content=False)
        return botocore.awsrequest.AWSResponse(request.url, status, told, raw)


def _key(url: str) -> str:
    return f"{url}/".split("/", 3)[3].strip("/")


def _is_web(redirect: Any) -> bool:
    """Whether a redirect comes from a gateway. S3's own are left to botocore, which signs again."""
    return not any(name in redirect.headers for name in ("x-amz-bucket-region", "x-amz-request-id"))


def _not_s3(url: str) -> PipeError:
    return PipeError(f"{url}: the answer is not that of a bucket. Check the endpoint.")


def _reworded(response: dict[str, Any], url: str) -> Exception:
    status = response["ResponseMetadata"]["HTTPStatusCode"]
    code = response.get("Error", {}).get("Code") or ""
    cause = f"status code: {status}" + f", {code:.60}" * code.isidentifier()
    if code in _PASSING:
        return Unavailable(cause)
    if status == 404:
        return missing(url)
    if status in (401, 403) or code in _EXPIRED:
        return refused(url, cause)
    if status in (200, 500):  # botocore reports a success that it cannot parse as one of these
        return _not_s3(url)
    fix = "Write smaller shards" if code == "EntityTooLarge" else "Check the address and the region"
    error = _Failed(f"{url}: the request failed ({cause}). {fix}.")
    error.status = status
    return error
