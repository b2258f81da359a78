"""HDF5 as a format: each array of fixed-size values at a file's top is a field, a row a sample."""

from functools import partial

import h5py
import numpy as np

from shardpipes import DataError, extend


def open_hdf5(shards, fields=None):
    specs, counts, places = zip(*(describe(shard, fields) for shard in shards), strict=True)
    if odd := [shard.path for shard, own in zip(shards, specs, strict=True) if own != specs[0]]:
        raise DataError(f"{odd[0]} has other arrays than {shards[0].path}; choose with fields=")
    starts, files, columns, blocks = np.cumsum([0, *counts]), extend.Files(shards), {}, None
    for name, spec in specs[0].items():
        offsets, steps = zip(*(place[name] for place in places), strict=True)
        size = spec.dtype.itemsize * int(np.prod(spec.shape))
        if None not in offsets:  # in one piece, so it is read where it lies
            spans = partial(locate, files, starts, np.array(offsets), size)
            columns[name] = extend.ArrayColumn(spec, spans)
            continue
        steps = [step * max(1, (4 << 20) // max(1, step * size)) for step in steps]  # to 4 MiB
        chunks = [np.diff([*range(0, n, step), n]) for n, step in zip(counts, steps, strict=True)]
        columns[name] = extend.ChunkedColumn(name, spec, shards, chunks, partial(unpack, name))
        blocks = np.cumsum([0, *np.concatenate(chunks)])
    return extend.Dataset(shards, starts, columns, block_starts=blocks)


def describe(shard, fields):
    """Each array's spec; the count of rows; each array's offset and the rows of its chunks."""
    with shard.open() as stream, h5py.File(stream) as file:
        found = {n: a for n in fields or file if isinstance(a := file.get(n), h5py.Dataset)}
        arrays = {n: a for n, a in found.items() if a.ndim and not a.dtype.hasobject}
        if len(counts := {len(a) for a in arrays.values()}) != 1:
            raise DataError(f"{shard.path} needs arrays of one length; choose some with fields=")
        specs = {n: extend.FieldSpec(a.dtype, a.shape[1:]) for n, a in arrays.items()}
        places = {n: (a.id.get_offset(), (a.chunks or [1])[0]) for n, a in arrays.items()}
        return specs, counts.pop(), places


def locate(files, starts, offsets, size, ids, keys):
    file = np.searchsorted(starts, ids, side="right") - 1
    offset = offsets[file] + (ids - starts[file]) * size
    return extend.Spans(files, file, offset, np.full(len(ids), size))


def unpack(name, shard, chunk, rows):
    with shard.open() as stream, h5py.File(stream) as file:
        return file[name][rows.start : rows.stop]


extend.register_format(extend.Format("hdf5", [".h5", ".hdf5"], b"\x89HDF\r\n\x1a\n", open_hdf5))
