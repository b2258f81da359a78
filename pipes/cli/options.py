"""Options and kinds of value that several commands share."""

import argparse
import json
import re
from collections.abc import Callable
from typing import Any


def at_least(least: int, most: int = 1 << 31) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\d{1,18}", text) or not least <= int(text) <= most:
            limits = f"at least {least}" if most == 1 << 31 else f"{least} to {most}"
            raise argparse.ArgumentTypeError(f"needs a whole number, {limits}, not {text!r}")
        return int(text)

    return parse


def size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])i?)?b?", text.lower())
    count = match and int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
    if not count:
        raise argparse.ArgumentTypeError(f"needs a size such as 500000, 64M or 1G, not {text!r}")
    return count


def pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        # Do not repeat the text, since it may be a secret.
        raise argparse.ArgumentTypeError("needs the form NAME=VALUE")
    return name, value


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_storage(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-option",
        action=_StorageOption,
        type=pair,
        dest="storage_options",
        metavar="NAME=VALUE",
        help="a setting for remote storage, such as endpoint=URL; may be repeated",
    )


class _StorageOption(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        name, value = values
        if value in ("true", "false") or value.startswith("{"):
            try:
                value = json.loads(value)
            except ValueError as error:
                raise argparse.ArgumentError(self, f"{name} is not valid JSON: {error}") from None
        setattr(namespace, self.dest, {**(getattr(namespace, self.dest) or {}), name: value})
