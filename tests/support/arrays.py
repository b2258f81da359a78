"""Array files from their own libraries' writers, and checks against the values written."""

import json
import pickle

import numpy as np
import zarr

import shardpipes as sp


def noise(shape, dtype="u2", seed=0):
    """Values that compress a little, as those of a camera do."""
    return np.random.default_rng(seed).poisson(40, shape).astype(dtype)


def box(whole, origin, size):
    return whole[(..., *(slice(at, at + n) for at, n in zip(origin, size, strict=True)))]


def assert_reads(source, expected, size, field="data", **options):
    """Whole samples, and patches by samples and by batches, equal `expected`."""
    dataset = pickle.loads(pickle.dumps(sp.open_dataset(source, **options)))
    assert len(dataset) == len(expected)
    for sample, wanted in zip(dataset, expected, strict=True):
        assert sample[field].dtype == wanted.dtype.newbyteorder("=")
        np.testing.assert_array_equal(sample[field], wanted)
    patch = sp.Patch(size, count=5, origin="at")
    pipe = sp.list_shards(source).read(patch=patch, index_field="id", **options)
    items = list(pipe)
    for batch in pipe.batch(4):
        items += (
            {name: values[n] for name, values in batch.items()} for n in range(len(batch["id"]))
        )
    assert len(items) == 10 * len(expected)
    for item in items:
        wanted = box(expected[item["id"]], item["at"].tolist(), size)
        np.testing.assert_array_equal(np.asarray(item[field]), wanted)


def _describe(group, ome):
    is_v3 = group.metadata.zarr_format == 3
    group.attrs.update({"ome": {"version": "0.5", **ome}} if is_v3 else ome)


def write_image(group, image, axes="tczyx", labels=(), channels=(), **layout):
    """An OME-Zarr image with two levels. `labels` gives each label's values and axes."""
    kinds = {"t": "time", "c": "channel"}
    for name, level in (("full", image), ("half", image[..., ::2, ::2])):
        group.create_array(name, data=level, **layout)
    scales = {
        "axes": [{"name": axis, "type": kinds.get(axis, "space")} for axis in axes],
        "datasets": [{"path": "full"}, {"path": "half"}],
    }
    _describe(
        group, {"multiscales": [scales], "omero": {"channels": [{"label": c} for c in channels]}}
    )
    if labels:
        _describe(parent := group.create_group("labels"), {"labels": list(labels)})
        for name, (values, own_axes) in labels.items():
            write_image(parent.create_group(name), values, own_axes)


def write_plate(path, positions, version=2, **options):
    """`positions` maps paths such as "A/1/0" to images."""
    plate, wells = zarr.open_group(path, mode="w", zarr_format=version), {}
    for position, image in positions.items():
        well, _, name = position.rpartition("/")
        wells.setdefault(well, []).append({"path": name})
        write_image(plate.create_group(position), image, **options)
    for well, images in wells.items():
        _describe(plate[well], {"well": {"images": images}})
    _describe(plate, {"plate": {"wells": [{"path": well} for well in wells]}})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
