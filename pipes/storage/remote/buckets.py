"""Google Cloud and Azure, through obstore. Only the fetcher process imports this."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ..._util.validate import import_optional
from ..._util.wording import option
from ...errors import PipeError, UsageError
from .clouds import resolved
from .objects import MissingError, Object, SizeAndVersion, missing, options_of, refused, version_of
from .retry import Unavailable, is_temporary, retried

obstore = import_optional("obstore", "remote", "Remote storage")

_READ_SECONDS = 30
_SLOWEST_UPLOAD = 64 << 10  # bytes a second
_CHUNK = 512 << 10
_CLIENT = {"connect_timeout": "10s", "read_timeout": f"{_READ_SECONDS}s", "timeout": "300s"}
_NO_ANSWER = re.compile("error sending request|body error|error decoding response|timed out", re.I)
_ABSENT = re.compile("connection ?refused|dns error", re.I)
_ADDRESS = re.compile("endpoint|base_url", re.I)


class BucketStore:
    def __init__(self, root: str, options: bytes) -> None:
        self._root, self._options = root, options
        self._store = self._open(_CLIENT)
        self._uploading: dict[int, Any] = {}

    def _open(self, timeouts: dict[str, str]) -> Any:
        options = dict(options_of(self._options))
        for name in ("check_versions", "retry_config"):
            options.pop(name, None)
        client: dict[str, Any] = timeouts | options.pop("client_options", {})
        try:
            options = resolved(self._root, options)
            # Allow plain HTTP if the user typed an http:// address.
            addresses = (v for k, v in {**os.environ, **options}.items() if _ADDRESS.search(k))
            if any(str(address).lower().startswith("http://") for address in addresses):
                client.setdefault("allow_http", True)
            return obstore.store.from_url(
                self._root, client_options=client, retry_config={"max_retries": 0}, **options
            )
        except PipeError:
            raise
        except Exception as error:
            raise UsageError(
                f"{self._root} cannot be opened: {_cause(error)}. Use an s3://, gs://, az://, "
                f"hf:// or http(s):// URL, and the {option('storage_options')} that obstore's "
                "from_url takes."
            ) from None

    def stat(self, url: str) -> SizeAndVersion:
        with _asking(url) as key:
            if not key:
                raise missing(url)
            return _facts(self._store.head(key))

    def list(self, url: str, deep: bool) -> dict[str, SizeAndVersion]:
        files: dict[str, SizeAndVersion] = {}
        last = None

        def go_on() -> None:
            nonlocal last
            with _asking(url) as key:
                if deep:
                    pages = self._store.list(key, offset=last)
                else:
                    pages = [self._store.list_with_delimiter(key)["objects"]]
                for meta in itertools.chain.from_iterable(pages):
                    last = meta["path"]
                    if name := last[len(key) :].lstrip("/"):
                        # Without an ETag, the version is asked when the file is read.
                        files[name] = _facts(meta) if meta["e_tag"] else (meta["size"], None)

        retried(go_on, url, self._options)
        # obstore drops the slash with which consoles mark a folder, and then finds no such key.
        for name in [
            n for n, (size, _) in files.items() if not size and "." not in n.split("/")[-1]
        ]:
            try:
                retried(partial(self.stat, f"{url.rstrip('/')}/{name}"), url, self._options)
            except MissingError:
                del files[name]
        return files

    def get(self, wanted: Object, start: int, stop: int) -> Iterator[bytes]:
        with _asking(wanted.url) as key:
            answer = self._store.get(key, options={"range": (start, stop)})
            wanted.check(*_facts(answer.meta))
            yield from map(bytes, answer.stream(_CHUNK))

    def read(self, url: str) -> bytes:
        with _asking(url) as key:
            return bytes(self._store.get(key).bytes())

    def put(self, url: str, data: bytes | Path, exclusive: bool) -> bool | None:
        # obstore's timeouts run while a body is being sent, so they must grow with its size.
        size = data.stat().st_size if isinstance(data, Path) else len(data)
        seconds = max(_READ_SECONDS, 1 << (size // _SLOWEST_UPLOAD).bit_length())
        if seconds not in self._uploading:
            longer = {"read_timeout": f"{seconds}s", "timeout": f"{max(seconds, 300)}s"}
            self._uploading[seconds] = self._open(_CLIENT | longer)
        with _asking(url) as key:
            try:
                mode = "create" if exclusive else "overwrite"
                self._uploading[seconds].put(key, data, mode=mode, max_concurrency=4)
            except obstore.exceptions.AlreadyExistsError:
                return False
            except Exception as error:
                if exclusive and (isinstance(error, NotImplementedError) or _status(error) == 501):
                    return None
                raise
        return True

    def delete(self, url: str) -> None:
        with _asking(url) as key:
            self._store.delete(key)


def _facts(meta: Any) -> SizeAndVersion:
    # obstore gives the timestamp 0 if there is no date.
    return meta["size"], version_of(meta["e_tag"], int(meta["last_modified"].timestamp()))


@contextlib.contextmanager
def _asking(url: str) -> Iterator[str]:
    """Yield the key of `url`, and convert obstore's errors to ours, without secrets."""
    try:
        yield f"{url}/".split("/", 3)[3].strip("/")
    except PipeError:
        raise
    except Exception as error:
        raise _reworded(error, url) from None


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
    if is_temporary(status) or (not status and _NO_ANSWER.search(str(error))):
        return Unavailable(cause, absent=bool(_ABSENT.search(str(error))))
    return PipeError(f"{url}: the request failed ({cause}). Check the address and the region.")


def _cause(error: Exception) -> str:
    """Return obstore's message without URLs or the response body, which may repeat a signature."""
    text = str(error).partition("\n\nDebug source")[0]
    if status := re.search(r"status code: \d+[ A-Za-z]*", text):
        code = re.search(r"<Code>(\w+)</Code>", text)
        return status[0] + (f", {code[1]}" if code else "")
    return re.sub(r" ?\w+://\S+", "", text.partition("\n")[0])[:300]
