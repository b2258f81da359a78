"""A folder to write into, on a disk or in an object store."""

import contextlib
import errno
import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._util.wording import option
from ..errors import UsageError
from .names import check_name, is_hub, is_url, is_web, join_url, local_path, redact
from .remote import link
from .settings import settings_from


class Folder(ABC):
    """A flat folder whose files are written atomically. It can be pickled."""

    url: str
    local: Path | None = None

    @abstractmethod
    def list(self) -> dict[str, int]:
        """Return the size of each file directly inside, by name. A missing folder is empty."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """Read a whole file. Return None if it does not exist."""

    @abstractmethod
    def put(self, name: str, data: bytes | Path, *, exclusive: bool = False) -> bool:
        """Store `data` atomically and durably. A Path is moved or deleted in any case.

        With `exclusive`, a file that exists is kept and the answer is False. That file may be this
        call's own: an upload whose answer was lost is sent again.
        """

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove the file, if there is one."""


class LocalFolder(Folder):
    """A directory, made on the first `put`. Faults of the disk surface as OSError."""

    local: Path

    def __init__(self, path: str) -> None:
        self.url, self.local = path, Path(path)

    def list(self) -> dict[str, int]:
        sizes = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self.local) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):  # another writer has just moved it
                    if entry.is_file():
                        sizes[entry.name] = entry.stat().st_size
        return dict(sorted(sizes.items()))

    def read(self, name: str) -> bytes | None:
        try:
            return self._path(name).read_bytes()
        except FileNotFoundError:
            return None

    def put(self, name: str, data: bytes | Path, *, exclusive: bool = False) -> bool:
        target = self._path(name)
        _make_directory(target.parent)
        staged = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            if isinstance(data, Path):
                shutil.move(data, staged)
            else:
                staged.write_bytes(data)
            _sync(staged)
            (_create if exclusive else os.replace)(staged, target)
        except FileExistsError:
            return False
        finally:
            staged.unlink(missing_ok=True)
        _sync(target.parent)
        return True

    def delete(self, name: str) -> None:
        path = self._path(name)
        with contextlib.suppress(FileNotFoundError):
            path.unlink()
            _sync(path.parent)

    def _path(self, name: str) -> Path:
        return self.local / check_name(name, self.url)


class RemoteFolder(Folder):
    """A prefix in a bucket. Faults surface as PipeError, after the retries."""

    def __init__(self, url: str, options: bytes) -> None:
        self.url, self._options = url.rstrip("/"), options
        self._conditional = True

    def list(self) -> dict[str, int]:
        found = link.call("list_folder", self.url, self._options)
        return {name: size for name, (size, _) in sorted(found.items())}

    def read(self, name: str) -> bytes | None:
        data: bytes | None = link.call("read", self._url(name), self._options)
        return data

    def put(self, name: str, data: bytes | Path, *, exclusive: bool = False) -> bool:
        sent = data.absolute() if isinstance(data, Path) else bytes(data)
        url, stored = self._url(name), None
        if self._conditional or not exclusive:
            stored = link.call("put", url, self._options, sent, exclusive)
        if stored is None:  # without conditional writes, the test and the write are two steps
            self._conditional = False
            exists = link.call("stat", url, self._options)
            stored = not exists and link.call("put", url, self._options, sent, False)
        if isinstance(data, Path):
            data.unlink()
        return bool(stored)

    def delete(self, name: str) -> None:
        link.call("delete", self._url(name), self._options)

    def _url(self, name: str) -> str:
        return join_url(self.url, check_name(name, self.url))


def open_folder(
    location: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> Folder:
    """Open the folder at a path or URL. It need not exist yet."""
    text = os.fspath(location)
    if not is_url(text):
        return LocalFolder(local_path(text))
    if is_hub(text):
        raise UsageError(f"{text} is read-only. Write to a folder, and send it with `hf upload`.")
    if is_web(text):
        raise UsageError(
            f"{redact(text)} is on a web server, which cannot be listed or written. Use an s3://, "
            "gs:// or az:// URL, with the server as "
            f"{option('storage_options', {'endpoint': 'URL'})}."
        )
    link.refresh()
    return RemoteFolder(text, settings_from({"storage_options": storage_options}).options)


def _create(staged: Path, target: Path) -> None:
    try:
        os.link(staged, target)
    except FileExistsError:
        raise
    except OSError:
        # Mounts without hard links may raise any error here. On those, the test and the move are
        # two steps, and a real fault shows in the move.
        if target.exists():
            raise FileExistsError(target) from None
        os.replace(staged, target)


def _make_directory(path: Path) -> None:
    if not path.is_dir():
        _make_directory(path.parent)
        path.mkdir(exist_ok=True)
        _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some mounts lack fsync
            raise
    finally:
        os.close(descriptor)
