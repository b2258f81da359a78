"""The functions that start a chain."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, Literal

from torch.utils.data import DistributedSampler, IterableDataset

from ._util.hf_datasets import stream_splits
from ._util.validate import check_choice, check_int, check_seed
from .errors import UsageError
from .formats.arrow.in_memory import rows_of_table
from .formats.files.folders import ImageTree
from .formats.files.labels import Classes, ClassNames, LabelType
from .formats.files.lists import open_list
from .formats.files.zipped import IN_ZIP, ZippedTree
from .formats.registry import find_sources
from .pipe import Pipe
from .stages.combine import Concat
from .stages.mix import Mix, check_weights, ordered_weights
from .stages.node import Node
from .stages.sources import Items, Iterated, Read, ShardList
from .stages.split import SplitByWorker
from .stages.zip import Zip

Weights = Sequence[float] | Mapping[str, float]


def list_shards(
    source: Any,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int | None = None,
    allow_commands: bool = False,
    access: str | None = None,
    on_error: Literal["raise", "skip"] = "raise",
) -> Pipe:
    """The files that `source` names, each as a `Shard`, in natural order.

    Args:
        source: A file, folder, glob, brace pattern, URL, or a list of those. For aligned npy
            files, a dict from field name to any of those.
        storage_options: Settings and credentials for remote storage.
        cache_dir: Where remote data is kept on this machine.
        cache_bytes: How much of it is kept.
        allow_commands: Run sources that start with "pipe:" in a shell, as WebDataset does.
        access: "map" to map files into memory, or "read" for positional reads. By default, those
            on a disk are mapped and those on a network mount are read.
        on_error: With "skip", a reader leaves out the files that it cannot open. Where it meets
            damage later, other items take the place of the lost ones, so that steps stay equal.

    >>> import pathlib, shardpipes as sp
    >>> for name in ("part-10.txt", "part-9.txt"):
    ...     _ = pathlib.Path(name).write_text("text")
    >>> [pathlib.Path(shard.path).name for shard in sp.list_shards("part-*.txt")]
    ['part-9.txt', 'part-10.txt']
    """
    check_choice("on_error", on_error, "raise", "skip")
    missing: list[str] | None = [] if on_error == "skip" else None
    found = find_sources(
        source,
        missing,
        storage_options=storage_options,
        cache_dir=cache_dir,
        cache_bytes=cache_bytes,
        allow_commands=allow_commands or None,
        access=access,
    )
    by_field = found if isinstance(found, dict) else None
    shards = [s for part in found.values() for s in part] if isinstance(found, dict) else found
    if not shards:
        raise UsageError("list_shards() was given no source; pass a file, folder or pattern")
    # Not the source itself: a URL may hold a signature, and a list may be long.
    more = f" and {len(shards) - 1} more" if len(shards) > 1 else ""
    for path in missing or ():
        logging.getLogger("shardpipes").warning("%s is missing, and is left out", path)
    files = ShardList(shards, by_field, None if missing is None else tuple(missing))
    return Pipe(files, (f"list_shards({shards[0].path!r}{more})",))


def image_folder(
    root: str | os.PathLike[str],
    *,
    classes: ClassNames | None = None,
    extra_extensions: Sequence[str] = (),
    path_field: str | None = None,
) -> Pipe:
    """`{"image": bytes, "label": int}` for each image in `root/CLASS/`.

    Order and labels are those of torchvision's `ImageFolder`. It takes every image that `decode`
    reads, and skips hidden files and files of other types.

    Args:
        root: A folder that holds one folder for each class; a zip of one; or such a folder in a
            zip, as in "pets.zip/train".
        classes: The names of labels 0, 1, 2..., or a file with one on each line. Classes may then
            be empty or absent. By default, label `i` is the `i`-th folder in sorted order.
        extra_extensions: Take these files too, such as `[".heic"]` for a decoder of your own.
        path_field: Add each file's path, such as "dog/1.png", under this name.

    >>> import shardpipes as sp
    >>> from PIL import Image
    >>> os.makedirs("pets/dog")
    >>> Image.new("RGB", (8, 8)).save("pets/dog/1.png")
    >>> sp.image_folder("pets", classes=["cat", "dog"]).peek()["label"]
    1
    """
    known = None if classes is None else Classes.given(classes)
    path = os.path.abspath(os.path.expanduser(root))
    zipped = IN_ZIP.fullmatch(path) and not os.path.isdir(path)
    tree = (ZippedTree if zipped else ImageTree)(
        path, known, extra_extensions, path_field=path_field
    )
    return Pipe(Read(tree.open_classes()), (f"image_folder({os.fspath(root)!r})",))


def file_list(
    path: str | os.PathLike[str],
    *,
    root: str | os.PathLike[str] | None = None,
    file_column: str | int | None = None,
    label_column: str | int | None = None,
    label_type: LabelType | None = None,
    labels: bool = True,
    classes: ClassNames | None = None,
    keep: Sequence[str] = (),
    suffix: str = "",
    delimiter: str | None = None,
    encoding: str | None = None,
) -> Pipe:
    """`{"image": bytes, "label": int}` for each row of a list of local files.

    If most files are not images, their field is "data".

    Args:
        path: A CSV, TSV, text, JSON Lines or JSON file.
        root: Where relative paths start. By default, the list's folder.
        file_column: A heading or, without a header, a number from 1. Usual headings are found.
        label_column: Likewise.
        label_type: What the labels are, if that is not clear. Names are numbered in sorted order.
        labels: If false, samples have no label.
        classes: The names of labels 0, 1, 2..., or a file with one on each line.
        keep: Further columns to give as fields: text from CSV, and their own types from JSON.
        suffix: Added to every file name, such as ".jpg".
        delimiter: One character, if it is not clear.
        encoding: Such as "cp1252", if the list is not UTF-8, UTF-16 or UTF-32.

    >>> import shardpipes as sp
    >>> _ = Path("bark.wav").write_bytes(b"RIFF")
    >>> _ = Path("sounds.csv").write_text("file,label\\nbark.wav,dog")
    >>> list(sp.file_list("sounds.csv", classes=["cat", "dog"]))
    [{'data': b'RIFF', 'label': 1}]
    """
    check_choice("label_type", label_type, None, "int", "float", "name")
    dataset = open_list(
        Path(path).expanduser(),
        Classes() if classes is None else Classes.given(classes),
        root=root,
        file_column=None if file_column is None else str(file_column),
        label_column=None if label_column is None else str(label_column),
        label_type=label_type,
        labels=labels,
        keep=[keep] if isinstance(keep, str) else keep,
        suffix=suffix,
        delimiter=delimiter,
        encoding=encoding,
    )
    return Pipe(Read(dataset), (f"file_list({os.fspath(path)!r})",))


def from_iterable(
    items: Any,
    *,
    already_split: Literal["worker", "rank", "both"] | None = None,
    seed_globals: bool = False,
) -> Pipe:
    """The items of a sequence or a map-style dataset, which are indexed, or of a re-iterable.

    Args:
        items: A dataset's `__getitems__` is used, if it has one. An iterable must start anew in
            each `iter()`. An Arrow table or a DataFrame gives its rows, as dicts.
        already_split: How an iterable splits itself. `split_by_worker` and `split_by_rank` then
            leave it alone. A Hugging Face stream is recognised without this.
        seed_globals: Seed the global generators for each item of a dataset, even before it is
            seen to draw from them.

    >>> import shardpipes as sp
    >>> list(sp.from_iterable([{"x": 1}, {"x": 2}]))
    [{'x': 1}, {'x': 2}]
    """
    check_choice("already_split", already_split, None, "worker", "rank", "both")
    if isinstance(items, Pipe):  # run as a stream, its splits would be applied twice
        return Pipe(items._chain, items._calls)._following([items], True)
    kind = type(items).__name__
    if isinstance(items, Iterator):
        raise UsageError(
            f"a {kind} is used up after one epoch. Pass a list, or an object whose __iter__ "
            "starts anew, or write from_iterable([argument]).flat_map(generator_function)."
        )
    if isinstance(items, str | bytes | Set | Mapping) and not isinstance(items, type({}.keys())):
        raise UsageError(f"a {kind} is not an ordered series of items; pass a list of them")
    by_index = hasattr(items, "__len__") and hasattr(items, "__getitem__")
    source: Node
    if by_index and not isinstance(items, IterableDataset):
        if already_split:
            raise UsageError(
                f"already_split= is for iterables. Pass the whole {kind}, and split it with "
                "split_by_rank() and split_by_worker()."
            )
        rows = rows_of_table(items)
        source = Items(items, seed_globals=seed_globals) if rows is None else Read(rows)
    elif not isinstance(items, Iterable):
        raise UsageError(f"from_iterable() takes a sequence, a dataset or an iterable, not {kind}")
    else:
        source = Iterated(items, _own_splits(items, already_split))
    _ = source.details  # before its items are read
    return Pipe(source, (f"from_iterable({kind})",))


def _own_splits(items: Any, said: str | None) -> frozenset[str]:
    if said:
        return frozenset(["worker", "rank"] if said == "both" else [said])
    if isinstance(getattr(items, "sampler", None), DistributedSampler):
        return frozenset(["rank"])
    return stream_splits(items)


def mix(
    pipes: Sequence[Pipe] | Mapping[str, Pipe],
    weights: Weights | Mapping[int, Weights] | None = None,
    *,
    length: int | None = None,
    until: Literal["first", "all"] = "first",
    seed: int | None = None,
    source_field: str | None = None,
) -> Pipe:
    """Items drawn from several pipes by a seeded schedule. Split every input, or the mix.

    Args:
        pipes: The inputs, as a list or by name. A restore continues named inputs where they were,
            also after others are added, removed or weighted anew.
        weights: The share of each input, as a list or by name; by default, its length. A schedule
            is a dict from a count of items to the weights from there on.
        length: The items of a pass, in place of `until`. Inputs cycle as often as that takes.
        until: "first" ends when an input runs out; "all" cycles the shorter ones until every
            input has been seen whole.
        seed: By default, the chain's seed.
        source_field: Add the name of each item's input as this field.

    >>> import shardpipes as sp
    >>> sp.mix({"web": sp.from_iterable([{"x": 1}])}, source_field="corpus").peek()
    {'x': 1, 'corpus': 'web'}
    >>> sorted(sp.mix([sp.from_iterable([0] * 3), sp.from_iterable([1] * 9)], [3, 1]))
    [0, 0, 0, 1, 1]
    >>> list(sp.mix([sp.from_iterable(list("abc")), sp.from_iterable(list("XY"))],
    ...     {0: [1, 0], 2: [0, 1], 5: [1, 0]}, length=7))
    ['a', 'b', 'X', 'Y', 'X', 'c', 'a']
    """
    check_choice("until", until, "first", "all")
    names = None
    if isinstance(pipes, Mapping):
        if not all(isinstance(name, str) and name for name in pipes):
            raise UsageError(f"the inputs of mix() need texts as names, not {list(pipes)!r:.80}")
        names = tuple(sorted(pipes))  # so that the order of the dict changes nothing
        pipes, weights = (
            [pipes[n] for n in names],
            None if weights is None else ordered_weights(weights, names),
        )
    if source_field is not None and not (names and isinstance(source_field, str)):
        raise UsageError(
            "source_field= names a field for the names of the inputs, as in "
            "mix({'web': a, 'code': b}, source_field='corpus')"
        )
    chains = _chains("mix", pipes)
    length = None if length is None else check_int("length", length)
    shares = None if weights is None else check_weights(weights, len(chains), length)
    return _combined(
        Mix(chains, shares, until, check_seed(seed), length, names, source_field), pipes
    )


def concat(pipes: Sequence[Pipe]) -> Pipe:
    """One pipe after another.

    Args:
        pipes: The inputs. Lists of shards join into one, which a reader may follow.

    >>> import shardpipes as sp
    >>> list(sp.concat([sp.from_iterable([1, 2]), sp.from_iterable([3])]))
    [1, 2, 3]
    """
    chains = _chains("concat", pipes)
    joined = _combined(Concat(chains), pipes)
    lists = [c for c in chains if isinstance(c, ShardList) and c.by_field is None]
    if len(lists) < len(chains):
        return joined
    # Lists of files make one list, which a reader can take and a split never pads.
    gone = [each.missing for each in lists if each.missing is not None]
    missing = sum(gone, ()) if len(gone) == len(lists) else None
    files = ShardList([shard for each in lists for shard in each.items], missing=missing)
    return Pipe(files, joined._calls)._following(pipes, False)


def zip(pipes: Sequence[Pipe]) -> Pipe:
    """Pipes side by side: dicts are merged, and other items make tuples.

    Args:
        pipes: Inputs of one length, or endless ones. Split and shuffle the result, not them.

    >>> import shardpipes as sp
    >>> list(sp.zip([sp.from_iterable([{"x": 1}]), sp.from_iterable([{"y": 2}])]))
    [{'x': 1, 'y': 2}]
    """
    return _combined(Zip(_chains("zip", pipes)), pipes)


def _chains(name: str, pipes: Sequence[Pipe]) -> tuple[Node, ...]:
    if not (isinstance(pipes, Sequence) and pipes and all(isinstance(p, Pipe) for p in pipes)):
        raise UsageError(f"{name}() takes a list of pipes, as in {name}([first, second])")
    chains = tuple(pipe._chain for pipe in pipes)
    if not any("worker" in chain.traits.own_splits for chain in chains):
        return chains
    # One input is split by worker whatever follows, so the others must be split here too.
    return tuple(chain if chain.traits.by_worker else SplitByWorker(chain) for chain in chains)


def _combined(stage: Node, pipes: Sequence[Pipe]) -> Pipe:
    options = stage.call().partition("(")[2]
    return Pipe(
        stage, (f"{stage.name}({list(pipes)}{', ' * (options != ')')}{options}",)
    )._following(pipes, False)
