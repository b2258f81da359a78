"""The methods of a pipe that turn shards into samples."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from numpy.typing import ArrayLike, DTypeLike

from ._util.validate import check_seed
from .core.dataset import Dataset, Streamed
from .core.patch import Patch
from .core.view import fields_to_open, view
from .core.window import Window
from .device.gds import on_device
from .epochs.runner import Runner
from .errors import UsageError
from .formats.arrays import HDF5, NIFTI, TIFF, ZARR
from .formats.arrow.options import Categories, FillNulls, Timestamps
from .formats.format import Format
from .formats.registry import format_named, is_built_in, open_any
from .stages.calls import typed_call
from .stages.damaged import ReplaceDamaged, open_undamaged
from .stages.files import ReadStreamed, shard_stages, whole_files
from .stages.node import rebase
from .stages.sources import Read
from .stages.unread_fields import Reopener

_GDS_OPTIONS = ("device", "output", "fallback", "verify")
Fields = Sequence[str] | None
Patches = Patch | Sequence[int] | None
# Not `Self`: editors built on Jedi take that for this class, and offer no stages after a reader.
P = TypeVar("P", bound="ReaderMethods")


class ReaderMethods(Runner):
    """The part of `Pipe` that reads files: `read`, and a method for each built-in format."""

    def read(
        self: P,
        format: Format | str | None = None,
        fields: Fields = None,
        *,
        index_field: str | None = None,
        window: Window | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> P:
        """The samples of files in any format, built in or your own.

        Args:
            format: A `shardpipes.extend.Format`, or the name of a registered one. By default it
                is detected from the first file.
            fields: Read only these fields.
            index_field: Add each sample's position in the dataset under this name.
            window: Make runs of consecutive samples the items.
            seed: For what the format draws at random, such as patches; by default the pipe's.
            **options: The format's own.

        >>> import numpy as np, shardpipes as sp
        >>> np.save("a.npy", np.array([5, 6]))
        >>> list(sp.list_shards("a.npy").read("npy", index_field="at", field="x"))
        [{'x': 5, 'at': 0}, {'x': 6, 'at': 1}]
        """
        shared = {"fields": fields, "index_field": index_field, "window": window, "seed": seed}
        chosen = None if format is None else format_named(format)
        return self._read(ReaderMethods.read, chosen, {**shared, **options})

    def read_paged(
        self: P,
        fields: Fields = None,
        *,
        patch: Patches = None,
        seed: int | None = None,
        index_field: str | None = None,
        window: Window | None = None,
    ) -> P:
        """The samples of files that `write_paged` wrote.

        Args:
            fields: Read only these fields.
            patch, seed: As for `read_npy`.
            index_field: Add each sample's position in the dataset under this name.
            window: Make runs of consecutive samples the items.

        >>> import shardpipes as sp
        >>> _ = sp.write_paged([{"x": n, "text": str(n)} for n in range(3)], "texts")
        >>> list(sp.list_shards("texts").read_paged(["x"]))
        [{'x': 0}, {'x': 1}, {'x': 2}]
        """
        return self._read(ReaderMethods.read_paged, "paged", locals())

    def read_paged_gds(
        self: P,
        fields: Fields = None,
        *,
        device: str | torch.device = "cuda",
        output: Literal["torch", "cupy"] = "torch",
        fallback: bool = True,
        verify: bool = True,
        patch: Patches = None,
        seed: int | None = None,
        index_field: str | None = None,
        window: Window | None = None,
    ) -> P:
        """Like `read_paged`, with array fields read into GPU memory as `read_npy_gds` does.

        Args:
            fields: Read only these fields.
            device: Where the arrays go.
            output: "torch" for tensors, or "cupy".
            fallback: If false, any path but GPUDirect Storage is an error.
            verify: Check pages as `read_paged` does, which reads each of them once on the host.
            patch, seed: As for `read_npy`.
            index_field: Add each sample's position in the dataset under this name.
            window: Make runs of consecutive samples the items.

        >>> import numpy as np, shardpipes as sp
        >>> _ = sp.write_paged([{"x": np.zeros(8, "f4")}] * 4, "vecs")
        >>> sp.list_shards("vecs").read_paged_gds().batch(4).peek()["x"].device  # doctest: +SKIP
        device(type='cuda', index=0)
        """
        return self._read(ReaderMethods.read_paged_gds, "paged", locals())

    def read_npy(
        self: P,
        field: str | Sequence[str] = "data",
        *,
        stacked: bool = True,
        patch: Patches = None,
        around: ArrayLike | None = None,
        seed: int | None = None,
        dtype: DTypeLike | None = None,
        shape: Sequence[int] = (),
        offset: int | None = None,
        fields: Fields = None,
        index_field: str | None = None,
        window: Window | None = None,
    ) -> P:
        """One sample for each index of the first axis, across any number of npy files.

        Args:
            field: The name of the array in each sample, unless `list_shards` was given a dict.
                A list stands for `fields`, which other readers take first.
            stacked: If false, each file is one sample.
            patch: A `Patch`, or a size: read only a random patch of it from the last axes.
            around: Points of shape (samples, points, axes of the patch). A patch then holds a
                random one of its sample's points, or lies anywhere if that one is negative.
            seed: For the places of patches; by default the pipe's.
            dtype: The element type of files that have no header.
            shape: The shape of one sample in such files.
            offset: How many bytes to skip at the start of each such file.
            fields: Read only these fields.
            index_field: Add each sample's position in the dataset under this name.
            window: Make runs of consecutive samples the items.

        >>> import numpy as np, shardpipes as sp
        >>> np.save("scans.npy", np.zeros((10, 64, 64), "f4"))
        >>> sp.list_shards("scans.npy").read_npy("scan", patch=(8, 8)).batch(4).peek()["scan"].shape
        torch.Size([4, 8, 8])
        """
        return self._read(ReaderMethods.read_npy, "npy", locals())

    def read_npy_gds(
        self: P,
        field: str | Sequence[str] = "data",
        *,
        stacked: bool = True,
        patch: Patches = None,
        around: ArrayLike | None = None,
        seed: int | None = None,
        dtype: DTypeLike | None = None,
        shape: Sequence[int] = (),
        offset: int | None = None,
        device: str | torch.device = "cuda",
        output: Literal["torch", "cupy"] = "torch",
        fallback: bool = True,
        fields: Fields = None,
        index_field: str | None = None,
        window: Window | None = None,
    ) -> P:
        """Like `read_npy`, read by byte range into GPU memory through kvikio and cuFile.

        Args:
            device: Where the arrays go.
            output: "torch" for tensors, or "cupy".
            fallback: If false, any path but GPUDirect Storage is an error.
            field, stacked, patch, around, seed, dtype, shape, offset, fields, index_field, window:
                As for `read_npy`.

        >>> import numpy as np, shardpipes as sp
        >>> sp.write_npy("scans.npy", np.zeros((10, 64, 64), "f4"))
        >>> sp.list_shards("scans.npy").read_npy_gds().peek()["data"].device  # doctest: +SKIP
        device(type='cuda', index=0)
        """
        return self._read(ReaderMethods.read_npy_gds, "npy", locals())

    def read_zarr(
        self: P,
        fields: Fields = None,
        *,
        stacked: bool = True,
        patch: Patches = None,
        level: int = 0,
        channels: Sequence[str | int] | None = None,
        mask_and_scale: bool = True,
        seed: int | None = None,
        name_field: str | None = None,
        index_field: str | None = None,
        window: Window | None = None,
        device: str | torch.device | None = None,
    ) -> P:
        """The arrays of Zarr 2 and 3 stores. In OME-Zarr, a sample is one position at one time.

        Args:
            fields: Read only these arrays of a group, or "image" and these labels.
            stacked: Each index of the first axis is a sample. If false, each store is one.
            patch: A `Patch`, or a size: read only a random patch of it from the last axes.
            level: The resolution of OME-Zarr, where 0 is the finest.
            channels: Read only these channels of OME-Zarr, by name or number.
            mask_and_scale: Apply `scale_factor`, `add_offset` and `_FillValue`, as xarray does.
            seed: For the places of patches; by default the pipe's.
            name_field: Add the path of each sample's store, position or group under this name.
            index_field: Add each sample's position in the dataset under this name.
            window: Make runs of consecutive samples the items. They stay within a store.
            device: Read into the memory of this GPU, as `read_npy_gds` does.

        >>> import numpy as np, shardpipes as sp, zarr
        >>> zarr.save_array("scans.zarr", np.ones((10, 64, 64), "u2"))
        >>> sp.list_shards("scans.zarr").read_zarr(patch=(8, 8)).batch(4).peek()["data"].shape
        torch.Size([4, 8, 8])
        """
        return self._read(ReaderMethods.read_zarr, ZARR, locals())

    def read_hdf5(
        self: P,
        fields: Fields = None,
        *,
        stacked: bool = True,
        patch: Patches = None,
        groups: str | None = None,
        mask_and_scale: bool = True,
        seed: int | None = None,
        name_field: str | None = None,
        index_field: str | None = None,
        window: Window | None = None,
        device: str | torch.device | None = None,
    ) -> P:
        """The arrays of HDF5 and NetCDF4 files.

        Args:
            fields: Read only these arrays, given by their paths.
            stacked: Each index of the first axis is a sample. If false, each file or group is one.
            groups: A pattern for groups that are each read like a file, such as `"trials/*"`. By
                default those named as episodes, such as "data/demo_0".
            patch, mask_and_scale, seed, name_field, index_field, window, device: As for
                `read_zarr`.

        >>> import h5py, shardpipes as sp
        >>> with h5py.File("robot.h5", "w") as file:
        ...     file["data/demo_0/action"], file["data/demo_1/action"] = [1, 2, 3], [4, 5]
        >>> runs = sp.list_shards("robot.h5").read_hdf5(window=sp.Window(2))
        >>> [run["action"].tolist() for run in runs]
        [[1, 2], [2, 3], [4, 5]]
        """
        return self._read(ReaderMethods.read_hdf5, HDF5, locals())

    def read_tiff(
        self: P,
        fields: Fields = None,
        *,
        stacked: bool = False,
        patch: Patches = None,
        series: int | None = None,
        level: int = 0,
        channels_first: bool = False,
        seed: int | None = None,
        name_field: str | None = None,
        index_field: str | None = None,
        window: Window | None = None,
        device: str | torch.device | None = None,
    ) -> P:
        """The stacks of TIFF and OME-TIFF files, as `tifffile.imread` gives them.

        Args:
            stacked: If true, each index of the first axis is a sample.
            series: Read only this series of each file. By default each is a sample.
            level: The resolution of a pyramid, where 0 is the finest.
            channels_first: Put channels and time before Z, Y and X. A patch that would cut them
                does so too.
            fields, patch, seed, name_field, index_field, window, device: As for `read_zarr`.

        >>> import numpy as np, shardpipes as sp, tifffile
        >>> _ = tifffile.imwrite("stack.tif", np.ones((10, 64, 64), "u2"), compression="zlib")
        >>> sp.list_shards("stack.tif").read_tiff(patch=(2, 8, 8)).peek()["data"].shape
        (2, 8, 8)
        """
        return self._read(ReaderMethods.read_tiff, TIFF, locals())

    def read_nifti(
        self: P,
        fields: Fields = None,
        *,
        stacked: bool = False,
        patch: Patches = None,
        channels_first: bool = False,
        mask_and_scale: bool = True,
        seed: int | None = None,
        name_field: str | None = None,
        index_field: str | None = None,
        window: Window | None = None,
        device: str | torch.device | None = None,
    ) -> P:
        """The volumes of .nii and .nii.gz files, with the axes and values that nibabel gives.

        Args:
            stacked: If true, each index of the first axis is a sample.
            channels_first: Put further axes before X, Y and Z. A patch that would cut them does
                so too.
            mask_and_scale: Apply the header's slope and intercept, if it has any.
            fields, patch, seed, name_field, index_field, window, device: As for `read_zarr`.

        >>> import nibabel, numpy as np, shardpipes as sp
        >>> nibabel.Nifti1Image(np.ones((30, 20, 10), "i2"), None).to_filename("head.nii.gz")
        >>> sp.list_shards("head.nii.gz").read_nifti().peek()["data"].shape
        (30, 20, 10)
        """
        return self._read(ReaderMethods.read_nifti, NIFTI, locals())

    def read_tokens(
        self: P,
        dtype: DTypeLike | None = None,
        *,
        bos_id: int | None = None,
        eos_id: int | None = None,
        fields: Fields = None,
        index_field: str | None = None,
        window: Window | None = None,
    ) -> P:
        """The `input_ids` of Megatron's, llm.c's, flat npy or headerless token files.

        A sample is a document where an `.idx` file, `bos_id` or `eos_id` marks them. Otherwise it
        is one token, and `window` makes sequences of those.

        Args:
            dtype: The type of the tokens in files that have neither a header nor an index.
            bos_id: The token that starts each document, as in llm.c's files.
            eos_id: The token that ends each document, as in nanoGPT's files.
            fields: Read only these fields.
            index_field: Add each sample's position in the dataset under this name.
            window: Make runs of consecutive samples the items.

        >>> import numpy as np, shardpipes as sp
        >>> np.array([5, 6, 0, 7, 0], "uint16").tofile("ids.bin")
        >>> documents = sp.list_shards("ids.bin").read_tokens("uint16", eos_id=0)
        >>> [document["input_ids"].tolist() for document in documents]
        [[5, 6, 0], [7, 0]]
        """
        return self._read(ReaderMethods.read_tokens, "tokens", locals())

    def read_tar(
        self: P,
        fields: Fields = None,
        *,
        index: bool | Literal["auto"] = "auto",
        dotted_keys: bool = False,
        merge: Mapping[str, Sequence[str]] | None = None,
        index_field: str | None = None,
        window: Window | None = None,
    ) -> P:
        """The samples of WebDataset shards, each member as bytes under its extension.

        Args:
            fields: Read only these fields. A pattern, such as `"*.jpg"`, takes "jpg" and
                "left.jpg", and leaves out the samples that have none of the fields.
            index: True to read by position, scanning tars that have no index; False to stream.
                "auto" scans only when that is cheap.
            dotted_keys: A key ends at the last dot of a member's name, not the first.
            merge: Fields that each sample takes from the first of several extensions that it has,
                as in `{"audio": ["flac", "mp3"]}`.
            index_field: Add each sample's position in the dataset under this name.
            window: Make runs of consecutive samples the items.

        >>> import shardpipes as sp, tarfile, pathlib
        >>> _ = pathlib.Path("cat.txt").write_text("a cat")
        >>> with tarfile.open("cat.tar", "w") as tar:
        ...     tar.add("cat.txt")
        >>> list(sp.list_shards("cat.tar").read_tar().decode())
        [{'__key__': 'cat', 'txt': 'a cat'}]
        """
        return self._read(ReaderMethods.read_tar, "tar", locals())

    def read_mds(
        self: P,
        fields: Fields = None,
        *,
        allow_pickle: bool = False,
        index_field: str | None = None,
        window: Window | None = None,
    ) -> P:
        """The samples of Mosaic Streaming shards.

        Args:
            fields: Read only these columns.
            allow_pickle: Load columns of pickles, which can run any code.
            index_field: Add each sample's position in the dataset under this name.
            window: Make runs of consecutive samples the items.

        >>> import json, pathlib, struct, shardpipes as sp
        >>> size = pathlib.Path("0.mds").write_bytes(struct.pack("<IIIq", 1, 12, 20, 7))
        >>> shard = dict(format="mds", version=2, samples=1, compression=None, column_names=["x"],
        ...     column_encodings=["int"], column_sizes=[8],
        ...     raw_data=dict(basename="0.mds", bytes=size, hashes={}))
        >>> _ = pathlib.Path("index.json").write_text(json.dumps(dict(version=2, shards=[shard])))
        >>> list(sp.list_shards("index.json").read_mds())  # MDSWriter writes such files
        [{'x': 7}]
        """
        return self._read(ReaderMethods.read_mds, "mds", locals())

    def read_beton(
        self: P,
        fields: Fields = None,
        *,
        index_field: str | None = None,
        window: Window | None = None,
    ) -> P:
        """The samples of FFCV files.

        Args:
            fields: Read only these fields.
            index_field: Add each sample's position in the dataset under this name.
            window: Make runs of consecutive samples the items.

        >>> import pathlib, struct, shardpipes as sp
        >>> data = struct.pack("<HHIQQB16s1024xq", 2, 1, 1 << 21, 1, 1073, 1, b"label", 7)
        >>> _ = pathlib.Path("a.beton").write_bytes(data)  # FFCV's DatasetWriter writes such files
        >>> list(sp.list_shards("a.beton").read_beton())
        [{'label': 7}]
        """
        return self._read(ReaderMethods.read_beton, "beton", locals())

    def read_parquet(
        self: P,
        fields: Fields = None,
        *,
        fill_nulls: FillNulls | None = None,
        categories: Categories | None = None,
        timestamps: Timestamps | None = None,
        index_field: str | None = None,
        window: Window | None = None,
    ) -> P:
        """The rows of Parquet files. Hugging Face's images, audio and video come as bytes.

        Args:
            fields: Read only these columns.
            fill_nulls: A dict with the value for the nulls of some columns, or one number for all
                columns of numbers. Null lists become empty.
            categories: Columns of text or integers to give as int64 ids, numbered in the sorted
                order of the files' values. A dict lists the values of ids 0, 1, 2... for each, as
                `pipe.categories` does. None in such a list stands for nulls and all other values.
            timestamps: Give timestamps and dates as int64 counts of this unit since 1970 in UTC,
                and durations too: "s", "ms", "us" or "ns".
            index_field: Add each sample's position in the dataset under this name.
            window: Make runs of consecutive samples the items.

        >>> import pyarrow as pa, pyarrow.parquet as pq, shardpipes as sp
        >>> pq.write_table(pa.table({"x": [1, 2], "text": ["a", "b"]}), "a.parquet")
        >>> sp.list_shards("a.parquet").read_parquet().batch(2).peek()
        {'x': tensor([1, 2]), 'text': ['a', 'b']}
        >>> sp.list_shards("a.parquet").read_parquet(categories=["text"]).batch(2).peek()
        {'x': tensor([1, 2]), 'text': tensor([0, 1])}
        """
        return self._read(ReaderMethods.read_parquet, "parquet", locals())

    def read_arrow(
        self: P,
        fields: Fields = None,
        *,
        fill_nulls: FillNulls | None = None,
        categories: Categories | None = None,
        timestamps: Timestamps | None = None,
        index_field: str | None = None,
        window: Window | None = None,
    ) -> P:
        """The rows of Arrow IPC files and streams, or of a folder from `save_to_disk`.

        Args:
            fields: Read only these columns.
            fill_nulls, categories, timestamps: As for `read_parquet`.
            index_field: Add each sample's position in the dataset under this name.
            window: Make runs of consecutive samples the items.

        >>> import pyarrow as pa, pyarrow.feather, shardpipes as sp
        >>> pa.feather.write_feather(pa.table({"x": [1, 2]}), "a.arrow")
        >>> list(sp.list_shards("a.arrow").read_arrow())
        [{'x': 1}, {'x': 2}]
        """
        return self._read(ReaderMethods.read_arrow, "arrow", locals())

    def read_jsonl(
        self: P,
        fields: Fields = None,
        *,
        index: bool | Literal["auto"] = "auto",
        index_field: str | None = None,
        window: Window | None = None,
    ) -> P:
        """The objects of JSON Lines files. By default, compressed files are streamed.

        Args:
            fields: Give only these fields.
            index: If false, stream the files, and do not read them whole to find their lines.
                If true, compressed files are unpacked into the machine's cache, and indexed too.
            index_field: Add each sample's position in the dataset under this name.
            window: Make runs of consecutive samples the items.

        >>> import pathlib, shardpipes as sp
        >>> _ = pathlib.Path("a.jsonl").write_text('{"x": 1, "text": "a"}\\n{"x": 2}')
        >>> sp.list_shards("a.jsonl").read_jsonl().batch(2).peek()
        {'x': tensor([1, 2]), 'text': ['a', None]}
        """
        return self._read(ReaderMethods.read_jsonl, "jsonl", locals())

    def read_csv(
        self: P,
        fields: Fields = None,
        *,
        columns: Sequence[str] | None = None,
        types: Mapping[str, Literal["int", "float", "bool", "str"]] | None = None,
        delimiter: str | None = None,
        decimal: Literal[".", ","] | None = None,
        quotes: bool | None = None,
        encoding: str | None = None,
        fill_nulls: FillNulls | None = None,
        categories: Categories | None = None,
        index_field: str | None = None,
        window: Window | None = None,
    ) -> P:
        """The rows of CSV and TSV files. A column of numbers gives numbers, and any other text.

        Args:
            fields: Read only these columns.
            columns: The names of all columns, for files without a header.
            types: For columns whose cells would mislead, such as numbers that are codes.
            delimiter: One character, if it is not clear.
            decimal: The decimal mark, if it is not clear.
            quotes: If false, a quote is a character like any other, as in many TSV files.
            encoding: Such as "cp1252", if the files are not UTF-8, UTF-16 or UTF-32.
            fill_nulls, categories: As for `read_parquet`.
            index_field: Add each sample's position in the dataset under this name.
            window: Make runs of consecutive samples the items.

        >>> import pathlib, shardpipes as sp
        >>> _ = pathlib.Path("a.csv").write_text("x;text\\n1,5;a\\n2;b")
        >>> list(sp.list_shards("a.csv").read_csv())
        [{'x': 1.5, 'text': 'a'}, {'x': 2.0, 'text': 'b'}]
        """
        return self._read(ReaderMethods.read_csv, "csv", locals())

    def read_lines(
        self: P,
        fields: Fields = None,
        *,
        encoding: str | None = None,
        index_field: str | None = None,
        window: Window | None = None,
    ) -> P:
        """Each line of text files, empty ones too, as the field `text` without its line break.

        Args:
            fields: Read only these fields.
            encoding: Such as "cp1252", if the files are not UTF-8, UTF-16 or UTF-32.
            index_field: Add each sample's position in the dataset under this name.
            window: Make runs of consecutive samples the items.

        >>> import pathlib, shardpipes as sp
        >>> _ = pathlib.Path("a.txt").write_text("one\\ntwo\\n")
        >>> list(sp.list_shards("a.txt").read_lines())
        [{'text': 'one'}, {'text': 'two'}]
        """
        return self._read(ReaderMethods.read_lines, "lines", locals())

    def read_zip(
        self: P,
        fields: Fields = None,
        *,
        dotted_keys: bool = False,
        merge: Mapping[str, Sequence[str]] | None = None,
        index_field: str | None = None,
        window: Window | None = None,
    ) -> P:
        """The members of zip files, grouped into samples as in `read_tar`.

        Args:
            fields, dotted_keys, merge, index_field, window: As for `read_tar`.

        >>> import zipfile, shardpipes as sp
        >>> with zipfile.ZipFile("cat.zip", "w") as archive:
        ...     archive.writestr("cat.txt", "a cat")
        >>> list(sp.list_shards("cat.zip").read_zip().decode())
        [{'__key__': 'cat', 'txt': 'a cat'}]
        """
        return self._read(ReaderMethods.read_zip, "zip", locals())

    def _read(
        self: P,
        method: Callable[..., Any],
        format: Format | str | None,
        arguments: Mapping[str, Any],
    ) -> P:
        """Replace the files with their samples, and put the stages so far after them.

        `arguments` are those of `method`, by name. The format gets those that are its own.
        """
        files, stages = shard_stages(self._chain, method.__name__)
        options = {name: value for name, value in arguments.items() if name != "self"}
        named = (
            {"format": format.name}
            if method is ReaderMethods.read and isinstance(format, Format)
            else {}
        )
        calls = (*self._calls, typed_call(method, options | named))
        if not isinstance(options.get("field", ""), str) and format == "npy":
            options |= {"field": "data", "fields": options["field"]}  # as other readers start
        fields, index_field, window = (options.pop(n) for n in ("fields", "index_field", "window"))
        seed = check_seed(options.pop("seed", None))
        if options.get("device", "") is None and not method.__name__.endswith("_gds"):
            del options["device"]
        is_foreign = isinstance(format, Format) and not is_built_in(format)
        for_gpu = _GDS_OPTIONS if "device" in options and not is_foreign else ()
        gds = {name: options.pop(name) for name in for_gpu if name in options}
        shards = files.by_field or list(files.items)
        wanted = {"fields": fields_to_open(fields, window), "window": window}
        open_all = partial(_opened, format, wanted | options)
        if files.missing is None or isinstance(shards, Mapping):
            data, damaged = open_all(shards), list[str]()
        else:
            data, damaged = open_undamaged(open_all, shards)
            shards = [shard for shard in shards if shard.path not in damaged]
        if files.missing is not None:
            stages.insert(0, ReplaceDamaged(files, (*files.missing, *damaged), from_shards=True))
        if isinstance(data, Streamed):
            if index_field is not None or window is not None:
                raise UsageError(f"index_field= and window= need indexed shards. {data.why}")
            stream = ReadStreamed(whole_files(self._chain), data, files.missing is not None)
            return type(self)(stream, calls)._following([self], False)
        if gds:
            data = on_device(data, **gds)
        reopen = (
            Reopener(shards, format, options, window, fields or ()) if fields is not None else None
        )
        source = Read(view(data, fields, index_field, window), seed, bool(gds), reopen)
        return type(self)(rebase(source, stages), calls)._following([self], False)


def _opened(
    format: Format | str | None, options: dict[str, Any], shards: Any
) -> Dataset | Streamed:
    return open_any(shards, format, **options)
