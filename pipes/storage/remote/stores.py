"""Requests through obstore. Only the fetcher process imports this."""

import base64
import contextlib
import functools
import importlib
import os
import pickle
import re
import threading
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ..._util.validate import import_optional
from ...errors import DataError, PipeError, UsageError
from ..cache import key_of
from ..names import is_web, redact
from .objects import Object, RefusedError

Facts = tuple[int, str]
"""An object's size and version."""

_CLIENT = {"connect_timeout": "10s", "read_timeout": "30s", "timeout": "300s"}
_BACKOFF = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=10), "base": 2}
_RETRY = {"max_retries": 8, "retry_timeout": timedelta(seconds=180), "backoff": _BACKOFF}
_AWS_SOURCES = "access_key_id|skip_signature|web_identity|container_credentials|credential_provider"
_opening = threading.Lock()


class _MissingError(DataError):
    pass


def stat(url: str, options: bytes) -> Facts | None:
    """The facts of the file at `url`, or None if there is none."""
    # A signed URL is good for GET alone. The body is left unread.
    request = {"head": not (is_web(url) and "?" in url)}
    with contextlib.suppress(_MissingError), _reaching(url, options) as (store, key):
        if key or is_web(url):
            answer = store.get(key, options=request)
            # Web servers answer for a folder with a page, and some for a missing file too.
            page = answer.attributes.get("Content-Type", "").startswith("text/html")
            if not (page and is_web(url)) or key.endswith((".html", ".htm")):
                return _facts(answer.meta)
    return None


def list_folder(url: str, options: bytes, deep: bool = False) -> dict[str, Facts]:
    """The files in the folder, or with `deep` all below it, by relative name."""
    with _reaching(url, options) as (store, key):
        found = store.list(key).collect() if deep else store.list_with_delimiter(key)["objects"]
    names = ((meta["path"][len(key) :].lstrip("/"), meta) for meta in found)
    return {name: _facts(meta) for name, meta in names if name}


def download(wanted: Object, start: int, stop: int) -> Any:
    """These bytes of this version, as a buffer."""
    # Small files can thus be read even from a server that knows no ranges.
    request = {} if stop - start == wanted.size else {"range": (start, stop)}
    parts: list[Any] = []
    with _reaching(wanted.url, wanted.options) as (store, key):
        # obstore retries, and resumes a cut stream if there is an ETag. This resumes the others.
        while start < stop:
            answer, first = store.get(key, options=request), start
            size, version = _facts(answer.meta)
            if (size, version) != (wanted.size, wanted.version):
                raise wanted.changed(size)
            try:
                for part in answer.stream(0) if answer.meta["e_tag"] is None else [answer.bytes()]:
                    parts.append(part)
                    start += len(part)
            except Exception:
                if start == first:
                    raise
            if start == first or start > stop:
                raise PipeError(f"{redact(wanted.url)}: the server sent a wrong number of bytes")
            request = {"range": (start, stop)}
    return parts[0] if len(parts) == 1 else b"".join(parts)


def read(url: str, options: bytes) -> bytes | None:
    with contextlib.suppress(_MissingError), _reaching(url, options) as (store, key):
        return bytes(store.get(key).bytes())
    return None


def put(url: str, options: bytes, data: bytes | Path, exclusive: bool) -> bool:
    with _reaching(url, options) as (store, key):
        try:
            store.put(key, data, mode="create" if exclusive else "overwrite", max_concurrency=4)
        except _obstore().exceptions.AlreadyExistsError:
            return False
    return True


def delete(url: str, options: bytes) -> None:
    with contextlib.suppress(_MissingError), _reaching(url, options) as (store, key):
        store.delete(key)


def _facts(meta: Any) -> Facts:
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    version = tag or int(meta["last_modified"].timestamp())  # obstore gives 0 for no date
    return meta["size"], f"{key_of(version):032x}" if version else ""


@contextlib.contextmanager
def _reaching(url: str, options: bytes) -> Iterator[tuple[Any, str]]:
    """The store and the key of `url`. Errors inside are reworded, and lose their secrets."""
    if is_web(url):
        parts = urlsplit(url)
        root, key = parts._replace(path="", fragment="").geturl(), unquote(parts.path)
    else:
        scheme, _, bucket, key = f"{url}/".split("/", 3)
        root = f"{scheme}//{bucket}"
    try:
        with _opening:
            store = _open_store(root, options)
        yield store, key.strip("/")
    except PipeError:
        raise
    except Exception as error:
        raise _reworded(error, redact(url)) from None


def _obstore() -> Any:
    return import_optional("obstore", "remote", "Remote storage")


@functools.lru_cache(8)
def _open_store(root: str, pickled: bytes) -> Any:
    stores = _obstore().store
    options = pickle.loads(pickled) if pickled else {}
    options.update(options.pop("config", None) or {})
    retry = {**_RETRY, **options.pop("retry_config", {})}
    client = {**_CLIENT, **options.pop("client_options", {})}
    # A plain-text address that the user wrote out needs no second consent.
    addresses = [
        root,
        *(v for k, v in {**os.environ, **options}.items() if "ENDPOINT" in k.upper()),
    ]
    if any(str(address).lower().startswith("http://") for address in addresses):
        client.setdefault("allow_http", True)
    try:
        if is_web(root):
            address = _without_login(root, client)
            return stores.HTTPStore.from_url(address, client_options=client, retry_config=retry)
        if root.startswith(("s3://", "s3a://")):
            options = _with_aws_credentials(root, options)
        return stores.from_url(root, client_options=client, retry_config=retry, **options)
    except PipeError:
        raise
    except Exception as error:
        raise UsageError(
            f"{redact(root)} cannot be opened: {_cause(error)}. Use an s3://, gs://, az:// or "
            "http(s):// URL, and the storage_options that obstore.store.from_url takes."
        ) from None


def _without_login(root: str, client: dict[str, Any]) -> str:
    """Move a name and password from the URL to a header."""
    parts = urlsplit(root)
    login, _, host = parts.netloc.rpartition("@")
    if login:
        token = base64.b64encode(unquote(login).encode()).decode()
        headers = client.get("default_headers", {})
        client["default_headers"] = {"Authorization": f"Basic {token}", **headers}
    return parts._replace(netloc=host).geturl()


def _with_aws_credentials(root: str, options: dict[str, Any]) -> dict[str, Any]:
    """Add what AWS's own tools heed and obstore does not: profiles, and the metadata switch."""
    given = [*options, *(name for name in os.environ if name.startswith("AWS_"))]
    if re.search(_AWS_SOURCES, " ".join(given), re.IGNORECASE):
        return options
    files = (
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
    )
    if any(os.path.exists(os.path.expanduser(file)) for file in files):
        session = import_optional("boto3", "remote", "Reading an AWS profile").Session()
        if session.get_credentials():
            provider = importlib.import_module("obstore.auth.boto3").Boto3CredentialProvider
            return {**options, "credential_provider": provider(session, ttl=timedelta(minutes=10))}
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise UsageError(
            f"{root}: no AWS credentials were found. Set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or for a public bucket pass "
            "storage_options={'skip_signature': True}."
        )
    return options


def _reworded(error: Exception, url: str) -> PipeError:
    kind, cause = type(error).__name__, _cause(error)
    if isinstance(error, FileNotFoundError) or kind == "NotFoundError" or "code: 404" in cause:
        return _MissingError(f"{url} was not found (404). Check the URL, or restore the file.")
    if kind in ("PermissionDeniedError", "UnauthenticatedError") or re.search(
        "code: 40[13]", cause
    ):
        return RefusedError(
            f"{url}: access was refused ({cause}). Check the credentials, and whether a signed "
            "URL has expired."
        )
    if "Range request not supported" in cause:
        return PipeError(
            f"{url}: the server ignores Range requests, so parts of the file cannot be fetched. "
            "Use a server that honours them, or download the files."
        )
    return PipeError(
        f"{url}: the request failed ({cause}). Check the address, region and network, or allow "
        "more retries with storage_options={'retry_config': ...}."
    )


def _cause(error: Exception) -> str:
    """obstore's message without URLs, or the body of the answer, which may repeat a signature."""
    text = str(error).partition("\n\nDebug source")[0]
    if status := re.search(r"status code: \d+[ A-Za-z]*", text):
        code = re.search(r"<Code>(\w+)</Code>", text)
        return status[0] + (f", {code[1]}" if code else "")
    return re.sub(r" ?\w+://\S+", "", text.partition("\n")[0])[:300]
