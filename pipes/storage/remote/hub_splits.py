"""Which files of a dataset on the Hub make up a split, by the rules of the `datasets` library."""

import posixpath
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from ...errors import UsageError
from ..patterns import glob, tree_of

T = TypeVar("T")
Splits = dict[str, list[str]]

_NOT_DATA = re.compile(
    r"(.*/)?(__.*/.*|.*\.(md|py|idx)|LICENSE.*|dummy_data\.zip"
    r"|(config|dataset_dict|dataset_infos?|state)\.json)"
)
_TABLE = re.compile(r"(?!(.*/)?metadata\.).*\.(parquet|arrow|jsonl?|ndjson)(\.(gz|bz2|xz|zstd?))?")
_BESIDE_TABLES = re.compile(r".*\.(png|jpe?g|gif|svg|pdf|txt|csv|zip|sh|ya?ml|ipynb|html|bib|cff)")
_CONVERTED = re.compile(r"([^/]+)/(?:partial-)?([^/]+?)(?:-part\d+)?/\d{4}\.parquet")
_SHARDED = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}


def split_files(
    dataset: str,
    card: Mapping[str, Any],
    files: Collection[str],
    split: str | None = None,
    config: str | None = None,
) -> list[str]:
    """The files of one split. Either name may be left out where there is no choice."""
    tree = tree_of(files)

    def matching(folder: str, patterns: str | list[str]) -> list[str]:
        found = (
            name
            for pattern in ([patterns] if isinstance(patterns, str) else patterns)
            for name in glob("", posixpath.normpath(f"{folder}/{pattern}"), tree.__getitem__)
        )
        return [n for n in dict.fromkeys(found) if n in files and not _NOT_DATA.fullmatch(n)]

    def declared(entry: Mapping[str, Any]) -> Splits:
        folder, parts = entry.get("data_dir") or ".", entry.get("data_files")
        if not parts:
            return _by_names(matching(folder, "**"), folder)
        if isinstance(parts, str) or isinstance(parts[0], str):
            return {"train": matching(folder, parts)}
        return {str(part["split"]): matching(folder, part["path"]) for part in parts}

    try:
        if entries := {str(entry["config_name"]): entry for entry in card.get("configs") or ()}:
            default = next((n for n, entry in entries.items() if entry.get("default")), "default")
            config = config or (default if default in entries else None)
            splits = declared(_choose(dataset, "config", config, entries))
        else:
            splits = _choose(dataset, "config", config, _undeclared(matching(".", "**")))
    except (LookupError, TypeError, AttributeError) as error:
        raise UsageError(
            f"the configs in the README of {dataset} are malformed ({error!r}). Name the files "
            f"with a pattern, as in {dataset}/data/train-*."
        ) from None
    if not (names := _choose(dataset, "split", split, splits)):
        raise UsageError(f"no file of {dataset} matches that split. Name the files with a pattern.")
    if any(map(_TABLE.fullmatch, names)):
        return [name for name in names if not _BESIDE_TABLES.fullmatch(name.lower())]
    return names


def _undeclared(names: list[str]) -> dict[str, Splits]:
    """The configurations of a repository whose README names none."""
    configs: dict[str, Splits] = {}
    for name in names:
        if not (match := _CONVERTED.fullmatch(name)):  # as the Hub lays out refs/convert/parquet
            return {"default": _by_names(names, ".")}
        configs.setdefault(match[1], {}).setdefault(match[2], []).append(name)
    return configs or {"default": {"train": []}}


def _by_names(names: list[str], folder: str) -> Splits:
    """Splits by numbered shards, else by words in the names of folders, else in those of files."""
    inside = {name: posixpath.relpath(f"/{name}", f"/{folder}") for name in names}
    splits: Splits = {}
    for name, path in inside.items():
        if match := _SHARDED.fullmatch(path):
            splits.setdefault(match[1], []).append(name)
    for ending in (r"([-._ 0-9][^/]*)?/", r"[-._ 0-9][^/]*$"):
        splits = splits or {
            split: found
            for split, words in _WORDS.items()
            if (pattern := re.compile(rf"(^|[-._ 0-9/])({words}){ending}"))
            and (found := [name for name, path in inside.items() if pattern.search(path)])
        }
    return splits or {"train": names}


def _choose(dataset: str, kind: str, name: str | None, choices: Mapping[str, T]) -> T:
    if name is None and len(choices) == 1:
        [name] = choices
    if name is None or name not in choices:
        problem = f"several {kind}s" if name is None else f"no {kind} {name!r}"
        raise UsageError(
            f"{dataset} has {problem}. Choose from {', '.join(choices):.1000}, and end the address "
            "in ?split=NAME or ?config=NAME&split=NAME."
        )
    return choices[name]
