"""Which module makes the requests for a URL. Only the fetcher process imports this."""

import functools
import importlib
from types import ModuleType
from typing import Any

from ..names import is_hub, is_web
from .objects import Object, options_of
from .retry import trust


def backend(url: str, options: bytes) -> ModuleType:
    """Each is imported on demand, as they need different packages."""
    if url.startswith(("s3://", "s3a://")) and _module("s3").serves(options):
        return _module("s3")
    return _module("hub" if is_hub(url) else "web" if is_web(url) else "buckets")


@functools.cache
def _module(name: str) -> ModuleType:
    return importlib.import_module(f".{name}", __package__)


def ask(operation: str, url: str, options: bytes, *arguments: Any) -> Any:
    """The answer of the backend's function `operation`."""
    if operation in ("read", "put", "delete"):  # a write starts with a listing, perhaps elsewhere
        trust(url)
    answer = getattr(backend(url, options), operation)(url, options, *arguments)
    if answer and not (is_hub(url) or options_of(options).get("check_versions", True)):
        if operation == "stat":
            return answer[0], ""
        if operation == "list_folder":
            return {name: (size, "") for name, (size, _) in answer.items()}
    return answer


def download(source: Object, start: int, stop: int) -> bytes:
    parts: list[memoryview] = []
    backend(source.url, source.options).download(source, start, stop, lambda _, p: parts.append(p))
    return b"".join(parts)
