"""How commands put things into words."""

import importlib.metadata
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

_SHOWN_RANGES = 8
# The library's messages name Python's arguments, which are options here.
_FLAGS = {
    r", or types=\{.*\} if they are text": lambda m: "",
    r"\b(overwrite|append|allow_pickle|dotted_keys)=True": lambda m: "--" + m[1].replace("_", "-"),
    r"\bstacked=False": lambda m: "--file-per-sample",
    r"\b(fields|dtype|columns|delimiter)=(?=[ ,.;]|$)": lambda m: f"--{m[1]}",
    r"\bdecimal=('.')": lambda m: f"--decimal {m[1]}",
    r"\bquotes=(True|False)": lambda m: "--quotes" if m[1] == "True" else "--no-quotes",
    r"\btypes=\{'([^']*)': '([^']*)'\}": lambda m: f"--type '{m[1]}={m[2]}'",
    r"\b(set|raise) (max_side|shard_bytes)": lambda m: f"{m[1]} --{m[2].replace('_', '-')}",
    r"Convert it with encode=\{.*: fn\}": lambda m: "Leave it out with --fields",
    r'with decode\(on_error="skip"\) right after the reader': lambda m: "with convert --skip-bad",
    r"\bstorage_options\b": lambda m: "--storage-option",
    r"\b([Rr]epeat (?:the|that)|The same) call\b": lambda m: f"{m[1]} command",
}


def as_flags(message: str) -> str:
    for pattern, flag in _FLAGS.items():
        message = re.sub(pattern, flag, message)
    return message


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
        print(as_flags(problem["cause"] if named else f"{problem['file']}: {problem['cause']}"))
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
