"""Reads files that the Hub's own tools have downloaded into `HF_HOME`."""

import contextlib
import json
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ...errors import PipeError
from ..names import check_name
from .hub_names import HubPath
from .objects import SizeAndVersion, version_of

_NUMBERED = re.compile(r"(.*)-\d{5}-of-(\d{5})[^/]*")


class OfflineError(PipeError):
    """A request to the Hub is needed, but HF_HUB_OFFLINE forbids it."""


def offline(place: HubPath, what: str = "it is") -> OfflineError:
    return OfflineError(
        f"{place}: HF_HUB_OFFLINE is set, and {what} neither in the cache nor under HF_HOME. Unset "
        f"it, or first run `hf download {place.repository} --repo-type dataset`."
    )


@dataclass(frozen=True)
class Downloads:
    root: Path

    def snapshot(self, place: HubPath) -> Path:
        return self._repository(place) / "snapshots" / place.revision

    def _repository(self, place: HubPath) -> Path:
        return self.root / f"datasets--{place.repository.replace('/', '--')}"

    def commit_of(self, place: HubPath) -> str:
        with contextlib.suppress(OSError):
            return (self._repository(place) / "refs" / place.revision).read_text().strip()
        raise offline(place)

    def files_of(self, place: HubPath, deep: bool) -> dict[str, SizeAndVersion]:
        """List the files in a folder, as the Hub would."""
        prefix = f"{place.path}/".lstrip("/")
        files = self._listed(place) or self._found(place)
        inside = {name[len(prefix) :]: files[name] for name in files if name.startswith(prefix)}
        return {name: facts for name, facts in inside.items() if deep or "/" not in name}

    def _listed(self, place: HubPath) -> dict[str, SizeAndVersion]:
        """Read the listing that newer Hub tools save.

        It includes files that were not downloaded.
        """
        with contextlib.suppress(OSError, ValueError, LookupError):
            path = self._repository(place) / "trees" / f"{place.revision}.json"
            files = json.loads(path.read_bytes())["files"]
            return {name: (f["size"], version_of(f["blob_id"])) for name, f in files.items()}
        return {}

    def _found(self, place: HubPath) -> dict[str, SizeAndVersion]:
        """List the downloaded files. Raise if a numbered series of shards is incomplete."""
        folder = self.snapshot(place)
        files: dict[str, SizeAndVersion] = {
            str(path.relative_to(folder)): (path.stat().st_size, version_of(path.resolve().name))
            for path in folder.rglob("*")
            if path.is_file()
        }
        if not files:
            raise offline(place)
        series = Counter(match.groups() for name in files if (match := _NUMBERED.fullmatch(name)))
        for (name, total), count in series.items():
            if count < int(total) and name.startswith(place.path):
                raise offline(place, f"{int(total) - count} of the files {name}-* are")
        return files

    def read(self, place: HubPath, size: int, start: int, stop: int) -> bytes | None:
        """Read a range of a downloaded file. None unless the file exists and has this `size`."""
        path = self.snapshot(place) / check_name(place.path, place.repository)
        with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size == size:
                return os.pread(file.fileno(), stop - start, start)
        return None
