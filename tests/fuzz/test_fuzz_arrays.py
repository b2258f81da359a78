"""Damaged chunks and metadata of arrays give values or a DataError, never a crash."""

import json
import os
import struct

import nibabel
import numcodecs
import numpy as np
import pytest
import zarr
from support.arrays import box, noise

import shardpipes as sp

pytestmark = pytest.mark.fuzz
ROUNDS = 60 * int(os.environ.get("FUZZ_SCALE", 1))


def blosc_store(path, values, compressor):
    zarr.create_array(path, data=values, chunks=values.shape, zarr_format=2, compressors=compressor)
    return path / ("0" + ".0" * (values.ndim - 1))


def one_patch(path, size, rng, shape):
    patch = sp.Patch(size, centers=[[rng.integers(shape)]], origin="at")
    return sp.open_dataset(path, patch=patch, cache_bytes=0)[0]


def with_blocks_in_order(frame, order):
    """The same chunk, as a writer on several threads may store it."""
    starts = np.frombuffer(frame, "<i4", len(order), 16).tolist()
    stops = dict(zip(sorted(starts), [*sorted(starts)[1:], len(frame)], strict=True))
    table, body = [0] * len(order), b""
    for block in order:
        table[block] = 16 + 4 * len(order) + len(body)
        body += frame[starts[block] : stops[starts[block]]]
    return frame[:16] + struct.pack(f"<{len(table)}i", *table) + body


def test_any_box_of_any_sound_blosc_chunk(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(ROUNDS // 2):
        shape = rng.integers(1, [8, 40, 300])
        values = noise((1, *shape), rng.choice(["u1", ">u2", "f4", "c16"]), number)
        codec, block = str(rng.choice(["zstd", "lz4", "blosclz"])), int(rng.integers(128, 5000))
        compressor = numcodecs.Blosc(codec, 3, int(rng.integers(3)), block)
        chunk = blosc_store(path := tmp_path / str(number), values, compressor)
        if not (frame := chunk.read_bytes())[2] & 2:
            count = -(-values.nbytes // struct.unpack_from("<I", frame, 8)[0])
            chunk.write_bytes(with_blocks_in_order(frame, rng.permutation(count)))
        for size in rng.integers(1, shape + 1, (4, 3)).tolist():
            item = one_patch(path, size, rng, shape)
            np.testing.assert_array_equal(item["data"], box(values[0], item["at"], size))


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_damaged_blosc_frames(tmp_path, codec):
    rng, shape, refused = np.random.default_rng(0), (9, 70, 150), 0
    chunk = blosc_store(tmp_path, noise((1, *shape)), numcodecs.Blosc(codec, 1, 1, 4096))
    frame = chunk.read_bytes()
    for _ in range(2 * ROUNDS):
        data = bytearray(frame)
        for at in rng.integers(rng.choice([16, 220, len(data)]), size=rng.integers(1, 4)):
            data[at] = rng.choice([0, 1, 2, 128, 255, rng.integers(256)])
        chunk.write_bytes(data)
        try:
            assert one_patch(tmp_path, (3, 9, 20), rng, shape)["data"].shape == (3, 9, 20)
        except sp.DataError as error:
            assert str(chunk) in str(error)
            refused += 1
    assert refused > ROUNDS // 4


def places(value):
    for key, part in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(part, dict | list):
            yield from places(part)


@pytest.mark.parametrize("version", [2, 3])
def test_damaged_zarr_metadata(tmp_path, version):
    layout = {"chunks": (1, 2, 3), "shards": (2, 4, 3) if version == 3 else None}
    zarr.create_array(tmp_path, data=noise((2, 4, 6)), zarr_format=version, **layout)
    path, rng = tmp_path / ("zarr.json" if version == 3 else ".zarray"), np.random.default_rng(0)
    text, wrong = path.read_text(), [None, -1, 0, 5, 1.5, 1 << 70, "", "x", [], {}, [[]], True]
    for _ in range(2 * ROUNDS):
        every = list(places(document := json.loads(text)))
        holder, key = every[rng.integers(len(every))]
        holder[key] = wrong[rng.integers(len(wrong))]
        path.write_text(json.dumps(document))
        try:
            list(sp.open_dataset(tmp_path, cache_bytes=0))
        except sp.PipeError as error:
            assert str(tmp_path) in str(error)


def test_damaged_nifti_headers(tmp_path):
    nibabel.Nifti1Image(noise((4, 5, 6)), None).to_filename(path := tmp_path / "a.nii")
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for _ in range(2 * ROUNDS):
        data = bytearray(whole)
        data[rng.integers(40, 120)] = rng.choice([0, 1, 7, 128, 255])
        path.write_bytes(data)
        try:
            list(sp.open_dataset(path))
        except sp.PipeError as error:
            assert "a.nii" in str(error)
