"""Finds the files of a Hub dataset's split, by the rules of the `datasets` library."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from ..._util.wording import option
from ...errors import UsageError
from ..patterns import glob, tree_of

T = TypeVar("T")
Splits = dict[str, list[str]]

_NOT_DATA = re.compile(
    r"(.*/)?(__.*/.*|.*\.(md|py|idx)|dummy_data\.zip|(config|dataset_dict|dataset_infos?)\.json)"
)
_METADATA = re.compile(r"(.*/)?metadata\.(csv|jsonl|parquet)")
_READ = ("parquet geoparquet gpq", "arrow", "json jsonl ndjson", "tar")
_UNREAD = (
    *("csv tsv", "txt", "xml", "h5 hdf5", "pdf", "nii", "zip"),
    "png jpg jpeg gif bmp webp tif tiff ppm pgm jp2",
    "wav flac mp3 ogg opus aiff",
    "mp4 mkv avi mov mpeg webm",
)
_KINDS = {ending: kind for kind in (*_READ, *_UNREAD) for ending in kind.split()}
"""Maps each extension that `datasets` knows to the group of extensions that it loads alike."""
_FAVOURED = ("csv", "json", "jsonl", "arrow", "parquet")  # a tie goes to the last
_OURS = re.compile(r".*\.(npy|npz|bin|beton|tgz)")
_ALTERING = {"filters", "columns", "field", "features", "sample_by", "skiprows", "usecols"}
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
    converted: bool,
    split: str | None = None,
    config: str | None = None,
) -> list[str]:
    """List the files of one split. `split` and `config` may be None where there is no choice.

    With `converted`, the commit may be the Hub's own conversion to Parquet.
    """
    tree = tree_of(files)

    def matching(folder: str, patterns: str | list[str]) -> list[str]:
        found: list[str] = []
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            path = posixpath.normpath(f"{folder}/{pattern}")
            if re.search(r"[*?[]", pattern):
                fitting = glob("", path, tree.__getitem__)
                found += (n for n in fitting if n in files and not _NOT_DATA.fullmatch(n))
            else:
                found.append(path)
        return list(dict.fromkeys(found))

    def declared(entry: Mapping[str, Any]) -> Splits:
        if altering := _ALTERING & {key for key, value in entry.items() if value is not None}:
            raise UsageError(
                f"the README of {dataset} gives this config {min(altering)!r}, which only the "
                f"datasets library applies. Name the files with a pattern, as in {dataset}/data/"
                f"train-*, and choose with {option('fields')} and where(); or read "
                "@refs/convert/parquet."
            )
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
            names = matching(".", "**")
            configs = (converted and _conversions(names)) or {"default": _by_names(names, ".")}
            splits = _choose(dataset, "config", config, configs)
    except (LookupError, TypeError, AttributeError) as error:
        raise UsageError(
            f"the configs in the README of {dataset} are malformed ({error!r}). Name the files "
            f"with a pattern, as in {dataset}/data/train-*."
        ) from None
    names = _choose(dataset, "split", split, splits)
    if absent := [name for name in names if name not in files]:
        raise UsageError(
            f"the README of {dataset} names {absent[0]}, which it does not hold. Choose another "
            "revision, or name the files with a pattern."
        )
    if not (names := _data_among(names, any_kind=bool(entries))):
        raise UsageError(f"no file of {dataset} matches that split. Name the files with a pattern.")
    return names


def _data_among(names: list[str], any_kind: bool) -> list[str]:
    """Keep the files of the commonest type. With `any_kind`, keep all types of data."""
    endings = {name: posixpath.basename(name).lower().split(".")[1:] for name in names}
    votes = Counter(
        (not _METADATA.fullmatch(name), ending)
        for name in names
        for ending in endings[name]
        if ending in _KINDS
    )

    def rank(vote: tuple[bool, str]) -> tuple[Any, ...]:
        return vote[0], votes[vote], [vote[1] == each for each in reversed(_FAVOURED)], vote[1]

    kind = _KINDS[max(votes, key=rank)[1]] if votes else None
    if kind not in _READ:  # the library would load no tables, and knows none of our own formats
        return [name for name in names if _OURS.fullmatch(name)] or names
    wanted = _KINDS.keys() if any_kind else {*kind.split(), "zip"}
    return [name for name in names if wanted & set(endings[name])]


def _conversions(names: list[str]) -> dict[str, Splits]:
    """Group files by configuration and split, if they have the layout of refs/convert/parquet."""
    configs, known = dict[str, Splits](), set(names)
    for name in names:
        match = _CONVERTED.fullmatch(name)
        if not match or f"{posixpath.dirname(name)}/0000.parquet" not in known:
            return {}
        configs.setdefault(match[1], {}).setdefault(match[2], []).append(name)
    return configs


def _by_names(names: list[str], folder: str) -> Splits:
    """Infer splits from numbered shards, else from folder names, else from file names."""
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
