"""Helpers that format and print the output of commands."""

import importlib.metadata
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

_SHOWN_RANGES = 8


def note(message: str) -> None:
    """Tell the user something that is not the command's result."""
    tqdm.write(message, file=sys.stderr)


def in_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:,.{0 if unit == 'bytes' else 1}f} {unit}"


def print_table(rows: Iterable[Sequence[str]]) -> None:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def print_problems(problems: Iterable[Mapping[str, Any]]) -> None:
    for problem in problems:
        # A cause that quotes an error starts with the file's whole path.
        named = problem["file"] in problem["cause"]
        print(problem["cause"] if named else f"{problem['file']}: {problem['cause']}")
        if ranges := problem["samples"]:
            shown = [f"{a}-{b - 1}" if b - a > 1 else str(a) for a, b in ranges[:_SHOWN_RANGES]]
            more = " and more (--json lists all)" * (len(ranges) > _SHOWN_RANGES)
            fields = f" ({', '.join(problem['fields'])})" * bool(problem["fields"])
            print(f"  lost samples: {', '.join(shown)}{more}{fields}")


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
