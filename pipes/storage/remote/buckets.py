"""Requests to other object stores, through obstore. Only the fetcher process imports this."""

import contextlib
import functools
import os
import re
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from ..._util.validate import import_optional
from ...errors import PipeError, UsageError
from .clouds import resolved
from .objects import Facts, MissingError, Object, Sink, missing, options_of, refused, version_of
from .retry import BACKOFF, Unavailable, may_pass, retried, trust

T = TypeVar("T")

_READ_SECONDS = 30
_SLOWEST_UPLOAD = 64 << 10  # bytes a second
_CLIENT = {"connect_timeout": "10s", "read_timeout": f"{_READ_SECONDS}s", "timeout": "300s"}
# obstore repeats one page of a listing, or the rest of a body. Longer faults are left to `retried`.
_RETRY = {"max_retries": 8, "retry_timeout": timedelta(seconds=180), "backoff": BACKOFF}
_NO_ANSWER = re.compile("error sending request|body error|error decoding response|timed out", re.I)
_ABSENT = re.compile("connection ?refused|dns error", re.I)
_ADDRESS = re.compile("endpoint|base_url", re.I)
_opening = threading.Lock()


def stat(url: str, options: bytes) -> Facts | None:
    """The facts of the file at `url`, or None if there is none."""
    with contextlib.suppress(MissingError):
        return _request(url, options, lambda store, key: _facts(store.head(key)) if key else None)
    return None


def list_folder(url: str, options: bytes, deep: bool = False) -> dict[str, Facts]:
    """The files in the folder, or with `deep` all below it, by relative name."""

    def ask(store: Any, key: str) -> dict[str, Facts]:
        found = store.list(key).collect() if deep else store.list_with_delimiter(key)["objects"]
        names = ((meta["path"][len(key) :].lstrip("/"), meta) for meta in found)
        # Without an ETag, the version is asked when the file is read.
        return {
            n: _facts(meta) if meta["e_tag"] else (meta["size"], None) for n, meta in names if n
        }

    files = _request(url, options, ask)
    # obstore drops the slash with which consoles mark a folder, and then finds no such key.
    suspects = [n for n, (size, _) in files.items() if not size and "." not in n.split("/")[-1]]
    for name in suspects:
        if stat(f"{url.rstrip('/')}/{name}", options) is None:
            del files[name]
    return files


def download(wanted: Object, start: int, stop: int, sink: Sink) -> None:
    """These bytes of this version."""

    def ask(store: Any, key: str) -> Any:
        answer = store.get(key, options={"range": (start, stop)})
        wanted.check(*_facts(answer.meta))
        if len(data := answer.bytes()) != stop - start:
            raise PipeError(f"{wanted.url}: the server sent a wrong number of bytes")
        return data

    trust(wanted.url)
    sink(start, memoryview(_request(wanted.url, wanted.options, ask)))


def read(url: str, options: bytes) -> bytes | None:
    with contextlib.suppress(MissingError):
        return _request(url, options, lambda store, key: bytes(store.get(key).bytes()))
    return None


def put(url: str, options: bytes, data: bytes | Path, exclusive: bool) -> bool | None:
    """Whether it was stored, or None if the store cannot make a write `exclusive`."""

    def ask(store: Any, key: str) -> bool | None:
        try:
            store.put(key, data, mode="create" if exclusive else "overwrite", max_concurrency=4)
        except _obstore().exceptions.AlreadyExistsError:
            return False
        except Exception as error:
            if exclusive and (isinstance(error, NotImplementedError) or _status(error) == 501):
                return None
            raise
        return True

    # obstore's timeouts run while a body is being sent, so they must grow with its size.
    size = data.stat().st_size if isinstance(data, Path) else len(data)
    seconds = 1 << (size // _SLOWEST_UPLOAD).bit_length()  # rounded, so that clients are shared
    return _request(url, options, ask, seconds if seconds > _READ_SECONDS else 0)


def delete(url: str, options: bytes) -> None:
    with contextlib.suppress(MissingError):
        _request(url, options, lambda store, key: store.delete(key))


def _facts(meta: Any) -> Facts:
    # obstore gives 0 for no date.
    return meta["size"], version_of(meta["e_tag"], int(meta["last_modified"].timestamp()))


def _request(url: str, options: bytes, ask: Callable[[Any, str], T], seconds: int = 0) -> T:
    """`ask(store, key)`, retried. Its errors are reworded, and lose their secrets."""
    scheme, _, bucket, key = f"{url}/".split("/", 3)
    with _opening:
        store, retry = _open_store(f"{scheme}//{bucket}", options, seconds)

    def attempt() -> T:
        try:
            return ask(store, key.strip("/"))
        except PipeError:
            raise
        except Exception as error:
            raise _reworded(error, url) from None

    return retried(attempt, url, retry)


def _obstore() -> Any:
    return import_optional("obstore", "remote", "Remote storage")


@functools.lru_cache(8)
def _open_store(root: str, pickled: bytes, seconds: int) -> tuple[Any, dict[str, Any]]:
    """The store, and the `retry_config` for what remains after its own retries.

    `seconds`, unless 0, is how long a request may take.
    """
    stores = _obstore().store
    options = dict(options_of(pickled))
    options.pop("check_versions", None)
    retry = options.pop("retry_config", {})
    longer = {"read_timeout": f"{seconds}s", "timeout": f"{seconds}s"} if seconds else {}
    client = {**_CLIENT, **longer, **options.pop("client_options", {})}
    try:
        options, settled = resolved(root, options, client)
        # A plain-text address that the user wrote out needs no second consent.
        addresses = (v for k, v in {**os.environ, **options}.items() if _ADDRESS.search(k))
        if any(str(address).lower().startswith("http://") for address in addresses):
            client.setdefault("allow_http", True)
        with _hidden(settled):
            store = stores.from_url(
                root, client_options=client, retry_config={**_RETRY, **retry}, **options
            )
    except PipeError:
        raise
    except Exception as error:
        raise UsageError(
            f"{root} cannot be opened: {_cause(error)}. Use an s3://, gs://, az://, hf:// or "
            "http(s):// URL, and the storage_options that obstore.store.from_url takes."
        ) from None
    return store, {"max_retries": 0} if "max_retries" in retry else retry


@contextlib.contextmanager
def _hidden(pattern: str) -> Iterator[None]:
    """Keep these variables from obstore, which would mix them into what it is given."""
    names = [name for name in os.environ if re.fullmatch(pattern, name)]
    for name in names:
        os.unsetenv(name)  # `os.environ` keeps it
    try:
        yield
    finally:
        for name in names:
            os.putenv(name, os.environ[name])


def _status(error: Exception) -> int:
    return int(found[1]) if (found := re.match(r"status code: (\d+)", _cause(error))) else 0


def _reworded(error: Exception, url: str) -> Exception:
    kind, cause, status = type(error).__name__, _cause(error), _status(error)
    if "EmptySegment" in str(error):
        return PipeError(f"{url} holds a key with '//', so it cannot be listed. Rename that key.")
    if "InvalidCertificate" in str(error):
        return PipeError(
            f"{url}: the server's certificate is not trusted. Name the file of its authority with "
            "SSL_CERT_FILE."
        )
    if isinstance(error, FileNotFoundError) or kind == "NotFoundError" or status == 404:
        return missing(url)
    if kind in ("PermissionDeniedError", "UnauthenticatedError") or status in (401, 403):
        return refused(url, cause)
    if may_pass(status) or (not status and _NO_ANSWER.search(str(error))):
        return Unavailable(cause, absent=bool(_ABSENT.search(str(error))))
    return PipeError(f"{url}: the request failed ({cause}). Check the address and the region.")


def _cause(error: Exception) -> str:
    """obstore's message without URLs, or the body of the answer, which may repeat a signature."""
    text = str(error).partition("\n\nDebug source")[0]
    if status := re.search(r"status code: \d+[ A-Za-z]*", text):
        code = re.search(r"<Code>(\w+)</Code>", text)
        return status[0] + (f", {code[1]}" if code else "")
    return re.sub(r" ?\w+://\S+", "", text.partition("\n")[0])[:300]
