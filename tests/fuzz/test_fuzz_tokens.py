"""A damaged index or header gives every token once and in order, or a named error."""

import os
import random

import numpy as np
import pytest
from support.tokens import write_llmc, write_megatron

import shardpipes as sp

pytestmark = pytest.mark.fuzz

ROUNDS = 400 * int(os.environ.get("FUZZ_SCALE", 1))
NUMBERS = [0, 1, 2, 3, 5, 8, -1, -2, 1 << 31, 1 << 40, 1 << 62, -1 << 63]
TOKENS = np.arange(15, dtype="uint16")


def mutated(rng, data, reach):
    data = bytearray(data)
    for _ in range(rng.randint(1, 2)):
        number = rng.choice(NUMBERS).to_bytes(8, "little", signed=True)
        new = rng.choice([rng.randbytes(1), number[:1], number[:4], number])
        at = rng.randrange(reach)
        data[at : at + len(new)] = new
    return data[: rng.choice([None] * 7 + [rng.randrange(len(data))])]


@pytest.mark.parametrize("kind", ["idx", "bin"])
def test_damaged_headers(kind, tmp_path):
    path, rng, refused = tmp_path / "a.bin", random.Random(0), 0
    if kind == "idx":
        write_megatron(path, TOKENS, [3, 0, 5, 1, 4, 2], [0, 1, 3, 4, 6])
    else:
        write_llmc(path, TOKENS)
    damaged = path.with_suffix(f".{kind}")
    whole = damaged.read_bytes()
    for _ in range(ROUNDS):
        damaged.unlink()
        damaged.write_bytes(mutated(rng, whole, len(whole) if kind == "idx" else 24))
        try:
            samples = [sample["input_ids"] for sample in sp.list_shards(path).read_tokens()]
        except sp.PipeError as error:
            assert "a.bin" in str(error) or "a.idx" in str(error)
            refused += 1
        else:
            assert np.hstack(samples).tolist() == TOKENS.tolist()
    assert 0 < refused < ROUNDS
