"""A damaged sound file gives a DataError or, where its format has checksums, the right samples."""

import os
import random

import pytest
from support.sounds import FORMATS, sound, without_length, without_tag

import shardpipes as sp

pytestmark = pytest.mark.fuzz

ROUNDS = 100 * int(os.environ.get("FUZZ_SCALE", 1))
STRIPPED = {"bare.mp3": ("mp3", without_tag), "bare.flac": ("flac", without_length)}


def mutated(rng, data, first):
    at = rng.randrange(first, rng.choice([first + 200, len(data), len(data)]))
    size = rng.choice([1, 1, 4, 50, 3000])
    new = rng.choice([rng.randbytes(size), bytes(size), b"\xff" * size, b""])
    return data[:at] + new + data[at + size :] if rng.random() < 0.85 else data[:at]


@pytest.mark.parametrize("name", [*FORMATS, *STRIPPED])
def test_damaged_files(name):
    kind, strip = STRIPPED.get(name, (name, bytes))
    data, rng, refused = strip(sound(kind, 6.0, 8000)), random.Random(0), 0
    for _ in range(ROUNDS):
        segment = rng.choice([{}, {"seconds": 0.5, "start": rng.uniform(0, 5.4), "pad": "zeros"}])
        decoder = sp.Audio(rng.choice([None, 12_000]), max_samples=1 << 22, **segment)
        # Nothing vouches for the rate in a header of WAV or FLAC, or for the samples of WAV or MP3.
        first = rng.choice([0, {"wav": 44, "flac": 42}.get(kind, 400 * ("mp3" in kind))])
        try:
            found = decoder(mutated(rng, data, first))
        except sp.DataError:
            refused += 1
            continue
        assert found.isfinite().all()
        if kind in ("ogg", "opus") or (first and name == "flac"):
            assert found.equal(decoder(data))
        elif first and name in FORMATS and name != "low.mp3":  # whose frames have no room for a tag
            assert found.shape == decoder(data).shape
    assert 0 < refused < ROUNDS


def test_an_mp3_that_lost_its_last_frame_to_a_missing_byte_is_refused():
    data = sound("cbr.mp3", 6.0, 8000)
    with pytest.raises(sp.DataError, match="cut short or damaged"):
        sp.Audio()(data[:-300] + data[-299:])
