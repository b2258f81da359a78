"""Damaged npy and npz files give numpy's values or a named error."""

import io
import os
import random

import numpy as np
import pytest
from support.npy import open_npy, take, values

from shardpipes import DataError

pytestmark = [pytest.mark.fuzz, pytest.mark.filterwarnings("ignore")]

ROUNDS = 600 * int(os.environ.get("FUZZ_SCALE", 1))
WORDS = [*"()[]{},'-0L", "True", "None", "'O'", "'V0'", "1e9", "9" * 18, "()", "(" * 300, "\0"]
DESCRS = ["'<f4'", "'O'", "'S0'", "'<U999999999'", "[]", "[('', 'V4')]", "('i2', (3,))", "None"]
DESCRS += ["[('a', 'u1', (0,))]", "[('a', 'u1', (99999, 99999))]", "[(('t', 'a'), '>i2')]", "'T'"]
DESCRS += ["[('a', [])]", "[('a', 'u1'), ('a.b', 'u1')]", "'i2,f4'", "'>M8'", "'g'", "'V3'"]
SIZES = [0, 0, 1, 2, 3, -1, 1 << 31, 1 << 47, 1 << 63, 1 << 70]


def saved(save, *arrays, **named):
    stream = io.BytesIO()
    save(stream, *arrays, **named)
    return stream.getvalue()


NPY = [
    saved(np.save, values((5, 3))),
    saved(np.save, np.asfortranarray(values((4, 3, 2), ">i2"))),
    saved(np.save, np.ones(4, [("a", "u1"), ("b", "f4", (2,))])),
]
NPZ = saved(np.savez, x=values((5, 3)), y=values((5,), "i8"))


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) if data[0] != 0x93 else min(len(data), 100))
        new = rng.choice([rng.randbytes(1), b"\xff" * 4, rng.choice(WORDS).encode()])
        data[at : at + len(new)] = new
    return data[: rng.choice([None] * 5 + [rng.randrange(len(data))])]


def invented(rng):
    shape = tuple(rng.choices(SIZES, k=rng.choice([0, 1, 1, 2, 2, 3, 40])))
    text = f"{{'descr': {rng.choice(DESCRS)}, 'fortran_order': {rng.random() < 0.5}, "
    text += f"'shape': {shape}}}\n"
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text.encode() + bytes(200)


def read(path, data):
    """The first samples, or None if the file is refused by name."""
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    try:
        dataset = open_npy({"data": path})
        lazy = take(dataset, range(min(len(dataset), 8)))
        lazy.prefetch()
        lazy.stack()
        return list(lazy)
    except DataError as error:
        assert path.name in str(error)
        return None


def part_of(row, name):
    """What numpy holds under a field's name, which has dots where parts are nested."""
    while names := row.dtype.names:
        outer, _, name = (name, "", "") if name in names else name.partition(".")
        row = row[outer]
    return row


def test_mutated_npy(tmp_path):
    rng, path, accepted = random.Random(0), tmp_path / "a.npy", 0
    for _ in range(ROUNDS):
        if samples := read(path, mutated(rng, rng.choice(NPY))):
            accepted += 1
            for sample, row in zip(samples, np.load(path), strict=False):
                for name, value in sample.items():
                    np.testing.assert_array_equal(value, part_of(row, name))
    assert 0 < accepted < ROUNDS


def test_invented_headers(tmp_path):
    rng = random.Random(1)
    outcomes = {read(tmp_path / "a.npy", invented(rng)) is None for _ in range(ROUNDS)}
    assert outcomes == {True, False}


def test_mutated_npz(tmp_path):
    rng = random.Random(2)
    outcomes = {read(tmp_path / "a.npz", mutated(rng, NPZ)) is None for _ in range(ROUNDS)}
    assert outcomes == {True, False}
