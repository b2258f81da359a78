"""The keywords that say how to reach files and where to cache them."""

import os
import pickle
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .._util.validate import check_choice, check_int
from ..errors import UsageError
from .cache import Cache, open_cache
from .names import SECRET_NAME, local_path
from .secret import Secret, revealed

KEYWORDS = ("storage_options", "cache_dir", "cache_bytes", "allow_commands", "access")


@dataclass(frozen=True)
class Settings:
    """The storage settings that the shards of one listing share."""

    _options: bytes | Secret[bytes] = field(default=b"", repr=False)
    cache_dir: str | None = None
    cache_bytes: int | None = None
    allow_commands: bool = False
    listing: str = ""
    """A unique id of this listing."""
    access: str = "auto"
    """How local files are read: "map", "read", or "auto" to choose by their mount."""

    @property
    def options(self) -> bytes:
        """The pickled `storage_options`."""
        return revealed(self._options)

    def cache(self) -> Cache:
        return open_cache(self.cache_dir, self.cache_bytes)


def settings_from(keywords: Mapping[str, Any] | None) -> Settings:
    given = {name: value for name, value in (keywords or {}).items() if value is not None}
    for name in given:
        check_choice("a storage keyword", name, *KEYWORDS)
    directory = given.get("cache_dir", os.environ.get("SHARDPIPES_CACHE_DIR") or None)
    if not isinstance(directory, str | os.PathLike | None):
        raise UsageError(f"cache_dir must be a path, not {directory!r}")
    limit = given.get("cache_bytes", os.environ.get("SHARDPIPES_CACHE_BYTES") or None)
    if isinstance(limit, str) and limit.isdecimal():
        limit = int(limit)
    check_choice("allow_commands", given.get("allow_commands", False), True, False)
    access = given.get("access", os.environ.get("SHARDPIPES_ACCESS") or "auto")
    name = "access" if "access" in given else "SHARDPIPES_ACCESS"
    check_choice(name, access, "auto", "map", "read")
    return Settings(
        _pickled(given.get("storage_options", {})),
        None if directory is None else local_path(directory),
        None if limit is None else check_int("cache_bytes", limit, least=0),
        given.get("allow_commands", False),
        uuid.uuid4().hex,
        access,
    )


def with_options(
    settings: Settings, change: Callable[[dict[str, Any]], dict[str, Any]]
) -> Settings:
    """Copy `settings`, with `change` applied to its `storage_options`."""
    options = pickle.loads(settings.options) if settings.options else {}
    return replace(settings, _options=_pickled(change(options)))


def _pickled(options: Any) -> bytes | Secret[bytes]:
    if not isinstance(options, Mapping):
        raise UsageError(f"storage_options must be a dict, not a {type(options).__name__}")
    if not options:
        return b""
    import cloudpickle

    try:
        pickled = bytes(cloudpickle.dumps(dict(options)))
    except Exception as error:
        raise UsageError(
            f"storage_options must be picklable, to reach other processes ({error}). "
            "Let a credential_provider make its session when it is called."
        ) from error
    return Secret(pickled) if _hold_secret(options) else pickled


def _hold_secret(options: Mapping[str, Any]) -> bool:
    for name, value in options.items():
        if isinstance(value, Mapping):
            if value and (name == "default_headers" or _hold_secret(value)):
                return True
        elif isinstance(value, str | bytes) and (SECRET_NAME.search(name) or "@" in str(value)):
            return True
    return False
