"""Datasets from the peers' own writers. Volumes are links to one, which saves the disk."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import h5py
import numcodecs
import numpy as np
import zarr

from .. import synthetic

CODECS = {
    "Blosc zstd": numcodecs.Blosc("zstd", 1, numcodecs.Blosc.BITSHUFFLE),  # as iohub writes
    "Blosc lz4": numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE),  # zarr 2's default
    "zstd": numcodecs.Zstd(),  # zarr 3's default
    "gzip": numcodecs.GZip(4),
}
EPISODES, STEPS = 8, 100


def volume(shape: tuple[int, ...]) -> Any:
    """Poisson noise, as a camera gives it. It repeats too far apart for any codec to notice."""
    return np.resize(np.random.default_rng(0).poisson(100, 5_000_011).astype("u2") + 100, shape)


def _name(*parts: Any) -> str:
    return "-".join("".join(c for c in str(part) if c.isalnum()) for part in parts)


def stack(data: Path, codec: str, shape: tuple[int, ...], chunks: Any, count: int) -> Path:
    """A Zarr array of `count` volumes."""

    def write(folder: Path) -> None:
        layout = {"chunks": (1, *chunks), "compressors": CODECS[codec], "zarr_format": 2}
        zarr.create_array(folder, shape=(count, *shape), dtype="u2", **layout)[0] = volume(shape)
        for chunk in list(folder.glob("0.*")):
            for number in range(1, count):
                os.link(chunk, folder / f"{number}{chunk.name[1:]}")

    return synthetic.kept(data / _name("volumes", codec, shape, chunks, count), write)


def stack_in_hdf5(data: Path, shape: tuple[int, ...], chunks: Any, count: int) -> Path:
    def write(folder: Path) -> None:
        with h5py.File(folder / "a.h5", "w") as file:
            layout = {"chunks": (1, *chunks), "compression": "gzip"}
            array = file.create_dataset("data", (count, *shape), "u2", **layout)
            array[0] = volume(shape)
            firsts = list[tuple[int, ...]]()
            array.id.chunk_iter(lambda chunk: firsts.append(chunk.chunk_offset))
            for corner in firsts:
                stored = array.id.read_direct_chunk(corner)[1]
                for number in range(1, count):
                    array.id.write_direct_chunk((number, *corner[1:]), stored)

    return synthetic.kept(data / _name("volumes-hdf5", shape, chunks, count), write) / "a.h5"


def weather(data: Path, times: int, cells: int) -> Path:
    """A chunk for each time, as anemoi writes it."""

    def write(folder: Path) -> None:
        rng, shape = np.random.default_rng(0), (times, 16, 1, cells)
        values = (280 + rng.normal(0, 0.1, shape).cumsum(-1)).astype("f4")
        layout = {"chunks": (1, *shape[1:]), "compressors": CODECS["Blosc lz4"], "zarr_format": 2}
        zarr.create_array(folder, data=values, **layout)

    return synthetic.kept(data / _name("weather", times, cells), write)


def episodes(data: Path, side: int, compression: str | None) -> Path:
    """A group for each episode, as robomimic writes them."""

    def write(folder: Path) -> None:
        rng = np.random.default_rng(0)
        with h5py.File(folder / "a.h5", "w") as file:
            for number in range(EPISODES):
                group, frames = file.create_group(f"data/demo_{number}"), (STEPS, side, side, 3)
                pixels = rng.poisson(20, frames).astype("u1")
                group.create_dataset("rgb", data=pixels, compression=compression)
                group["action"], group["state"] = rng.random((STEPS, 7)), rng.random((STEPS, 9))

    return synthetic.kept(data / _name("episodes", side, compression), write) / "a.h5"


def plate(data: Path, positions: int) -> Path:
    """OME-Zarr 0.4, with 25 positions in a well."""

    def group(folder: Path, attributes: dict[str, Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".zgroup").write_text('{"zarr_format": 2}')
        (folder / ".zattrs").write_text(json.dumps(attributes))

    def write(folder: Path) -> None:
        shape, first = (1, 1, 16, 256, 256), folder / "0/0/0/0"
        layout = {"chunks": shape, "compressors": CODECS["Blosc zstd"], "zarr_format": 2}
        zarr.create_array(first, data=volume(shape), **layout)
        wells = [f"{number // 20}/{number % 20}" for number in range(positions // 25)]
        group(folder, {"plate": {"wells": [{"path": well} for well in wells]}})
        scales = {"axes": [{"name": axis} for axis in "tczyx"], "datasets": [{"path": "0"}]}
        for well in wells:
            group(folder / well, {"well": {"images": [{"path": str(n)} for n in range(25)]}})
            for position in (folder / well / str(number) for number in range(25)):
                group(position, {"multiscales": [{**scales, "name": str(position)}]})
                if position != first.parent:
                    shutil.copytree(first, position / "0", copy_function=os.link)

    return synthetic.kept(data / _name("plate", positions), write)
