"""JSON that carries its own version and checksum: footers, manifests and markers of writes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import xxhash

from ...errors import DataError

VERSION = 1
_FIRST_LINE = b'{"checksum":"%016x",\n'
_FIRST_BYTES = len(_FIRST_LINE % 0)


class Damaged(DataError):
    """The bytes are corrupt, as opposed to unreachable or of a newer version."""


def seal(role: str, content: dict[str, Any]) -> bytes:
    """Encode `content` as a JSON object whose first line holds the checksum of the rest."""
    document = {"format": f"shardpipes-{role}", "version": VERSION, **content}
    rest = json.dumps(document, separators=(",", ":"))[1:].encode() + b"\n"
    return _FIRST_LINE % xxhash.xxh3_64_intdigest(rest) + rest


@contextmanager
def unsealed(role: str, data: bytes, path: str, fix: str) -> Iterator[dict[str, Any]]:
    """Yield the content of a sealed document. Errors in the block become a DataError."""
    try:
        checksum = xxhash.xxh3_64_intdigest(memoryview(data)[_FIRST_BYTES:])
        require(data[:_FIRST_BYTES] == _FIRST_LINE % checksum, "its checksum does not match")
        content = json.loads(data)
        require(content["format"] == f"shardpipes-{role}", "it is another kind of document")
        if content["version"] != VERSION:
            raise DataError(
                f"{path} has version {content['version']!r:.20} of the paged format, and this "
                f"shardpipes reads version {VERSION}. Upgrade shardpipes."
            )
        yield content
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise Damaged(f"{path}: the {role} is damaged ({cause}). {fix}") from error


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def natural(value: Any) -> int:
    """Check that `value` is a size or a count, so small that sums of a few fit 64 bits."""
    if type(value) is not int or not 0 <= value < 1 << 48:
        raise ValueError(f"{value!r:.40} is not a size")
    return value


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{value!r:.40} is not a string")
    return value
