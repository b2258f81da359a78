"""The methods of a pipe that turn shards into samples."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import torch

from ._util.validate import check_seed
from .core.dataset import Dataset, Streamed
from .core.window import Window, view
from .device.gds import on_device
from .epochs.runner import Runner
from .errors import UsageError
from .formats.beton import open_beton
from .formats.mds import open_mds
from .formats.npy import open_npy
from .formats.paged import open_paged
from .formats.registry import expect
from .formats.tar import open_tar
from .stages.files import ReadStreamed, shard_stages, whole_files
from .stages.node import rebase, typed_call
from .stages.sources import Read, ShardList
from .storage import Shard

Fields = Sequence[str] | None
Device = str | torch.device
_DEVICE_OPTIONS = ("device", "output", "fallback", "verify")


class Readers(Runner):
    """Every reader takes `fields` (read only these), `index_field` (add each sample's position in
    the dataset under this name) and `window` (make runs of samples the items).
    """

    def read_paged(
        self, fields: Fields = None, *, index_field: str | None = None, window: Window | None = None
    ) -> Self:
        """The samples of files that `write_paged` wrote."""
        return self._read(
            Readers.read_paged, locals(), lambda files: open_paged(_of(files, "paged"))
        )

    def read_paged_gds(
        self,
        fields: Fields = None,
        *,
        device: Device = "cuda",
        output: str = "torch",
        fallback: bool = True,
        verify: bool = False,
        index_field: str | None = None,
        window: Window | None = None,
    ) -> Self:
        """Like `read_paged`, with array fields read into GPU memory as `read_npy_gds` does.

        Their checksums are checked only with `verify`, which reads each page once on the host.
        """
        arguments = locals()
        return self._read(Readers.read_paged_gds, arguments, lambda f: open_paged(_of(f, "paged")))

    def read_npy(
        self,
        field: str = "data",
        *,
        stacked: bool = True,
        patch: Sequence[int] | None = None,
        seed: int | None = None,
        dtype: Any = None,
        shape: Sequence[int] = (),
        fields: Fields = None,
        index_field: str | None = None,
        window: Window | None = None,
    ) -> Self:
        """One sample for each index of the first axis, across any number of npy files.

        Args:
            field: The name of the array in each sample, unless `list_shards` was given a dict.
            stacked: If false, each file is one sample.
            patch: Read only a random patch of this size from the last axes.
            dtype: With `shape`, the type of one sample in files that have no header.
        """
        arguments = locals()
        return self._read(Readers.read_npy, arguments, lambda files: _npy(files, arguments))

    def read_npy_gds(
        self,
        field: str = "data",
        *,
        stacked: bool = True,
        patch: Sequence[int] | None = None,
        seed: int | None = None,
        dtype: Any = None,
        shape: Sequence[int] = (),
        device: Device = "cuda",
        output: str = "torch",
        fallback: bool = True,
        fields: Fields = None,
        index_field: str | None = None,
        window: Window | None = None,
    ) -> Self:
        """Like `read_npy`, read by byte range into GPU memory through kvikio.

        Args:
            output: "torch" for tensors, or "cupy".
            fallback: If false, any path but GPUDirect Storage is an error.
        """
        arguments = locals()
        return self._read(Readers.read_npy_gds, arguments, lambda files: _npy(files, arguments))

    def read_tar(
        self,
        fields: Fields = None,
        *,
        index: bool | Literal["auto"] = "auto",
        dotted_keys: bool = False,
        index_field: str | None = None,
        window: Window | None = None,
    ) -> Self:
        """The samples of WebDataset shards, each member as bytes under its extension.

        Args:
            index: True to read by position, scanning tars that have no index; False to stream.
                "auto" scans only when that is cheap.
            dotted_keys: A key ends at the last dot of a member's name, not the first.
        """
        arguments = locals()

        def opened(files: ShardList) -> Dataset | Streamed:
            return open_tar(
                _of(files, "tar"), _needed(arguments), index=index, dotted_keys=dotted_keys
            )

        return self._read(Readers.read_tar, arguments, opened)

    def read_mds(
        self,
        fields: Fields = None,
        *,
        allow_pickle: bool = False,
        index_field: str | None = None,
        window: Window | None = None,
    ) -> Self:
        """The samples of Mosaic Streaming shards."""
        arguments = locals()
        return self._read(
            Readers.read_mds,
            arguments,
            lambda f: open_mds(_of(f, "mds"), _needed(arguments), allow_pickle=allow_pickle),
        )

    def read_beton(
        self, fields: Fields = None, *, index_field: str | None = None, window: Window | None = None
    ) -> Self:
        """The samples of FFCV files."""
        return self._read(
            Readers.read_beton, locals(), lambda files: open_beton(_of(files, "beton"))
        )

    def _read(
        self,
        method: Callable[..., Any],
        arguments: dict[str, Any],
        opener: Callable[[ShardList], Dataset | Streamed],
    ) -> Self:
        files, stages = shard_stages(self._chain, method.__name__)
        calls = (*self._calls, typed_call(method, arguments))
        data = opener(files)
        fields, index_field, window = (arguments[n] for n in ("fields", "index_field", "window"))
        if isinstance(data, Streamed):
            if index_field is not None or window is not None:
                raise UsageError(f"index_field= and window= need indexed shards. {data.why}")
            return type(self)(ReadStreamed(whole_files(self._chain), data), calls)
        if "device" in arguments:
            options = {n: value for n, value in arguments.items() if n in _DEVICE_OPTIONS}
            data = on_device(data.only(_needed(arguments)), **options)
        source = Read(view(data, fields, index_field, window), check_seed(arguments.get("seed")))
        return type(self)(rebase(source, stages), calls)


def _of(files: ShardList, format: str) -> list[Shard]:
    if files.by_field is not None:
        raise UsageError("a dict of sources is for read_npy(); join other formats with zip()")
    expect(files.items, format)
    return list(files.items)


def _needed(arguments: dict[str, Any]) -> list[str] | None:
    """The fields to open: those asked for, and the one that marks episodes."""
    fields, within = arguments["fields"], getattr(arguments["window"], "within", None)
    if fields is None:
        return None
    names = [fields] if isinstance(fields, str) else list(fields)
    return [*names, within] if isinstance(within, str) and within not in names else names


def _npy(files: ShardList, arguments: dict[str, Any]) -> Dataset:
    by_field = files.by_field or {arguments["field"]: list(files.items)}
    if arguments["dtype"] is None:
        expect(files.items, "npy")
    options = {name: arguments[name] for name in ("stacked", "patch", "dtype", "shape")}
    return open_npy(by_field, _needed(arguments), **options)
