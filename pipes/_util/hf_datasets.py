"""The adapter for Hugging Face's `datasets`. Only this module uses that library's private names.

It never imports the library: it is given one of its objects, or does nothing.
"""

import contextlib
import copy
import io
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from .validate import is_a


def is_stream(items: Any) -> bool:
    return is_a(items, "datasets", "IterableDataset")


def stream_splits(items: Any) -> frozenset[str]:
    """Tell how a stream splits itself: by worker, and by rank after `split_dataset_by_node`."""
    if not is_stream(items):
        return frozenset()
    by_rank = getattr(getattr(items, "_distributed", None), "world_size", 1) > 1
    return frozenset(["worker", "rank"] if by_rank else ["worker"])


def only_column(items: Any, name: Any) -> Any:
    """Drop the other columns of a dataset, unless its transform may need them."""
    plain = is_a(items, "datasets", "Dataset") and not _transforms(items)
    return items.select_columns([name]) if plain and name in items.column_names else items


def embedded_bytes(value: Any) -> Any:
    """Take the bytes out of `{"bytes": ..., "path": ...}`. Other values stay as they are."""
    is_file = type(value) is dict and value.keys() == {"bytes", "path"}
    return value["bytes"] if is_file and isinstance(value["bytes"], bytes) else value


def _features(dataset: Any) -> dict[str, Any]:
    """Get the features of a `datasets` dataset or stream. A stream may not know them."""
    known = is_a(dataset, "datasets", "Dataset") or is_stream(dataset)
    return dict(dataset.features or {}) if known else {}


def _transforms(dataset: Any) -> bool:
    return is_a(dataset, "datasets", "Dataset") and dataset.format["type"] == "custom"


def label_names(dataset: Any) -> Sequence[str] | None:
    """Get the names of a dataset's labels, unless a transform may renumber them."""
    return None if _transforms(dataset) else getattr(_features(dataset).get("label"), "names", None)


def with_own_bytes(dataset: Any, *, decoded: Collection[str] | None = None) -> Any:
    """Make a view of a dataset whose PIL images keep their files. Other objects stay as they are.

    With `decoded`, audio, video and undecoded images come as bytes, except for the fields named
    there.
    """
    if not (features := _features(dataset)):
        return dataset
    raw = decoded is not None and not _transforms(dataset)
    for name, feature in features.items():
        kind = type(feature).__name__
        if "decode_example" in getattr(feature, "__dict__", ()):  # this is such a view already
            continue
        if kind == "Image" and feature.decode:
            decode = partial(_open_image, feature)
        elif kind in ("Image", "Audio", "Video") and raw and name not in (decoded or ()):
            if not (feature.decode or is_a(dataset, "datasets", "Dataset")):
                continue  # a stream's paths may be URLs
            decode = partial(_file_bytes)
        else:
            continue
        features[name] = copy.copy(feature)
        vars(features[name]).update(decode=True, decode_example=decode)
    # The copy shares the rows, their order and their format. `cast_column` would cast the rows.
    view = object.__new__(type(dataset))  # `copy` would give a stream the very same __dict__
    vars(view).update(vars(dataset))
    view._info = copy.copy(dataset.info)
    view._info.features = type(dataset.features)(features)
    return view


def _file_bytes(value: dict[str, Any], **_: Any) -> bytes:
    return Path(value["path"]).read_bytes() if value["bytes"] is None else bytes(value["bytes"])


def _open_image(feature: Any, value: Any, **options: Any) -> Any:
    """Open an image as `feature` would, without loading it: that would drop its file."""
    with contextlib.suppress(OSError, TypeError, ValueError):  # fall back to `feature`
        data = _file_bytes(value)
        probe = Image.open(io.BytesIO(data))  # reading a PNG's EXIF loads it
        upright = probe.getexif().get(ExifTags.Base.Orientation, 1) == 1
        if upright and feature.mode in (None, probe.mode):
            image = Image.open(io.BytesIO(data))
            image.filename = value["path"] if value["bytes"] is None else ""
            return image
    return feature.decode_example(value, **options)
