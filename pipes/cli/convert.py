"""Write images, a list of files or other shards as a paged dataset, or as tars.

After any interruption, run the same command again: it continues from the finished shards.

examples:
  shardpipes convert imagenet/train data/train --jpeg --max-side 500
  shardpipes convert labels.csv data/val --root photos --classes data/train/paged-classes.txt
  shardpipes convert 'shards/*.tar' s3://bucket/train --part 3/16
  shardpipes convert image=x.npy label=y.npy data/arrays
  shardpipes convert data/train tars --to tar
  torchrun --nproc-per-node 4 -m shardpipes convert imagenet/train data/train
"""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from tqdm import tqdm

from .._util.threads import fair_share
from .._util.wording import counted
from ..codecs import FullImage, Jpeg, Pixels
from ..errors import DecodeError, UsageError
from ..formats.files.labels import Classes
from ..formats.paged import MANIFEST
from ..formats.paged.classes import CLASSES, pack_classes, parse_classes
from ..pipe import Pipe
from ..storage.folder import Folder, open_folder
from ..writing import write_paged
from ..writing.shards import SHARD_BYTES
from ..writing.tar import write_tar
from ..writing.values import pack_image
from . import inputs, options
from .report import in_bytes

_SHOWN_CLASSES = 20


def configure(parser: argparse.ArgumentParser) -> None:
    inputs.add_options(parser)
    parser.add_argument("out", metavar="OUT", help="the folder or URL to write to")
    output = parser.add_argument_group("output")
    add, existing = output.add_argument, output.add_mutually_exclusive_group().add_argument
    add("--to", choices=("paged", "tar"), default="paged", help="(default: paged)")
    existing("--overwrite", action="store_true", help="replace the dataset in OUT")
    existing("--append", action="store_true", help="add to the dataset in OUT")
    add(
        "--shard-bytes",
        type=options.size,
        default=SHARD_BYTES,
        metavar="SIZE",
        help="such as 1G (default: 256M)",
    )
    add("--classes", metavar="FILE", help="class names, one a line, in the order of their labels")
    add(
        "--type",
        action="append",
        type=options.pair,
        default=[],
        metavar="FIELD=TYPE",
        help="a type that the first samples do not reveal, such as ragged, json or bytes?",
    )
    add(
        "--workers",
        type=options.at_least(0),
        metavar="N",
        help="processes that read and encode (default: all cores if images are decoded, else 0)",
    )
    add(
        "--part",
        type=_part,
        metavar="I/N",
        help="write share I of N, from 0; 'rank', the default under torchrun, reads RANK",
    )
    add = parser.add_argument_group("images (copied as they are, unless re-encoded)").add_argument
    add("--jpeg", action="store_true", help="re-encode, so that crops decode faster")
    add("--pixels", action="store_true", help="store them decoded: fastest to read, and large")
    add("--quality", type=options.at_least(1, 100), metavar="Q", help="re-encode (default: 90)")
    add("--max-side", type=options.at_least(1), metavar="N", help="re-encode, shrinking to this")
    add("--exif-transpose", action="store_true", help="re-encode, turning photos upright")
    add("--max-pixels", type=options.at_least(1), metavar="N", help="accept images this large")
    add("--skip-bad", action="store_true", help="name and leave out bad images, or JSON lines")
    add("--image-field", metavar="NAME", help="the field that these apply to, among several")


def run(args: argparse.Namespace) -> int:
    folder = open_folder(args.out, args.storage_options)
    if args.to == "tar" and (args.append or args.part or args.type):
        raise UsageError("--append, --part and --type are for paged output, not --to tar")
    known = _known_classes(args, folder)
    source = inputs.open_input(args, known)
    if args.skip_bad and source.format == "jsonl":
        source = replace(source, reader=source.reader.decode({}, on_error="skip"))
    _check_apart(args, source, folder)
    _check_classes(args, source, known, folder)
    pipe, workers = _prepared(source, args)
    classes = max(source.classes, list(known.names), key=len)
    count = "samples" if source.count is None else counted(source.count, "sample")
    print(f"Converting {count} with the fields {', '.join(source.examples)}.")
    _print_classes(classes, everything=args.to == "tar")
    sys.stdout.flush()
    if args.to == "tar":
        return _to_tar(pipe, source, args, folder)
    return _to_paged(pipe, workers, () if classes == source.classes else classes, args, folder)


def _prepared(source: inputs.Input, args: argparse.Namespace) -> tuple[Pipe, int]:
    """Return the pipe of samples to write, and the number of worker processes."""
    encode = args.jpeg or args.pixels or args.quality or args.max_side or args.exif_transpose
    if not encode and (not args.skip_bad or source.format == "jsonl"):
        return source.pipe, args.workers or 0
    if args.pixels and (args.jpeg or args.quality):
        raise UsageError("--pixels stores no JPEGs; leave out --jpeg and --quality")
    limit = {"max_pixels": args.max_pixels} if args.max_pixels else {}
    form = Pixels if args.pixels else partial(Jpeg, args.quality or Jpeg.quality)
    encoder = form(args.max_side, exif_transpose=args.exif_transpose, **limit)
    codecs: dict[str, Any] = dict.fromkeys(source.examples)
    codecs[source.image_field(args.image_field)] = encoder if encode else partial(_checked, **limit)
    workers = fair_share() if args.workers is None else args.workers
    # Samples that can only be read in order cannot be split among processes, so use threads.
    in_order = args.skip_bad or source.count is None or args.to == "tar"
    # Unlike the writer's `encode`, this stage knows which file a bad image came from.
    pipe = source.pipe.decode(
        codecs, threads=workers * in_order, on_error="skip" if args.skip_bad else "raise"
    )
    return pipe, 0 if in_order else workers


def _checked(image: Any, **limit: Any) -> Any:
    FullImage(**limit).decode(image)
    return image


def _to_paged(
    pipe: Pipe, workers: int, classes: Sequence[str], args: argparse.Namespace, folder: Folder
) -> int:
    part: Any = args.part or ("rank" if "TORCHELASTIC_RUN_ID" in os.environ else None)
    try:
        written = write_paged(
            pipe,
            args.out,
            types=dict(args.type),
            workers=workers,
            shard_bytes=args.shard_bytes,
            overwrite=args.overwrite,
            append=args.append,
            part=part,
            storage_options=args.storage_options,
        )
    except KeyboardInterrupt as error:
        error.add_note(f"{folder.url} keeps its finished shards: repeat the command to go on.")
        raise
    except DecodeError as error:
        if not (args.skip_bad or args.append):
            error.add_note("To leave out bad images instead, add --skip-bad and --overwrite.")
        raise
    if not written.finished:
        print(f"This part is done. The part that ends last finishes {folder.url}.")
        return 0
    if classes:  # names that the source lacks, so the writer has not stored them
        folder.put(CLASSES, pack_classes(classes))
    print(
        f"{folder.url} holds {counted(written.samples, 'sample')} in "
        f"{counted(written.shards, 'shard')}, {in_bytes(written.size)}."
    )
    return 0


def _to_tar(pipe: Pipe, source: inputs.Input, args: argparse.Namespace, folder: Folder) -> int:
    if source.format == "beton":  # or its raw images would get another extension than its JPEGs
        for name, column in getattr(source.data, "columns", {}).items():
            if column.spec.kind == "image":
                pipe = pipe.map(pack_image, field=name)
    with tqdm(iter(pipe), "writing", source.count, unit=" samples", disable=None) as samples:
        written = write_tar(
            samples,
            args.out,
            shard_bytes=args.shard_bytes,
            overwrite=args.overwrite,
            storage_options=args.storage_options,
        )
    print(f"{folder.url} holds {counted(written, 'sample')} in indexed tars.")
    return 0


def _known_classes(args: argparse.Namespace, folder: Folder) -> Classes:
    before = list(parse_classes(folder.read(CLASSES) or b"")) if args.append else []
    if not args.classes:
        return Classes(before)
    given = Classes.given(args.classes)
    if given.names[: len(before)] != before:
        raise UsageError(f"{args.classes} must start with the classes of {folder.url}/{CLASSES}")
    return given


def _check_classes(
    args: argparse.Namespace, source: inputs.Input, known: Classes, folder: Folder
) -> None:
    """Raise if one label would stand for two classes after the write."""
    if source.classes and args.append and not known.names and folder.read(MANIFEST):
        raise UsageError(
            f"{folder.url} has no {CLASSES}, so the numbers of its classes are unknown. "
            "Give them with --classes."
        )
    if any(old != new for old, new in zip(known.names, source.classes, strict=False)):
        raise UsageError(f"{args.sources[0]} numbers its classes in another way; see its {CLASSES}")


def _print_classes(classes: list[str], everything: bool) -> None:
    shown = classes if everything else classes[:_SHOWN_CLASSES]
    if classes:
        kept = "" if everything else f", kept in {CLASSES} beside the shards"
        print(f"{counted(len(classes), 'class', 'classes')}{kept}:")
    for label, name in enumerate(shown):
        print(f"{label:5}  {name}")
    if len(shown) < len(classes):
        print(f"  ... and {len(classes) - len(shown):,} more")


def _check_apart(args: argparse.Namespace, source: inputs.Input, folder: Folder) -> None:
    """Raise if the output is inside the input, where a second run would read it."""
    out = folder.local.resolve() if folder.local else None
    if source.format == "images":
        inside = out is not None and out.is_relative_to(
            Path(args.sources[0]).expanduser().resolve()
        )
    else:
        parents = {shard.path.rpartition("/")[0] for shard in source.data.shards}
        inside = str(out or folder.url) in {os.path.realpath(p) if out else p for p in parents}
    if inside:
        raise UsageError(f"{folder.url} lies among the input; write to a folder of its own")


def _part(text: str) -> tuple[int, int] | Literal["rank"]:
    if text == "rank":
        return "rank"
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(
            f"needs 'rank', or I/N with I from 0 to N-1, such as 0/8; not {text!r}"
        )
    return int(match[1]), int(match[2])
