"""A damaged video gives a clip or a DataError, and the same one each time. A cut one never lies."""

import os
import random

import pytest

import shardpipes as sp

pytest.importorskip("av")
from support.videos import video

pytestmark = pytest.mark.fuzz

ROUNDS = 60 * int(os.environ.get("FUZZ_SCALE", 1))
KINDS = [
    "b-frames",
    "trimmed",
    "fragments",
    "HEVC",
    "AV1",
    "VP8",
    "variable rate, mkv",
    "MPEG-4, avi",
]
NUMBERS = [0, 1, 2, 255, 1 << 16, 1 << 22, (1 << 31) - 1, 1 << 31, (1 << 32) - 1]
CLIPS = [
    sp.Clip(4, step=5, image=sp.RandomResizedCrop(16), mask=True),
    sp.Clip(4, rate=5, mask=True, max_pixels=1 << 20),
]


def mutated(rng, data):
    data, index = bytearray(data), max(0, data.find(b"moov"))
    for _ in range(rng.randint(1, 4)):
        at = rng.choice(
            [rng.randrange(len(data)), rng.randrange(index, min(index + 1500, len(data)))]
        )
        new = rng.choice([rng.randbytes(1), rng.randbytes(16), rng.choice(NUMBERS).to_bytes(4)])
        data[at : at + len(new)] = new
    return bytes(data)


def outcome(decode, *arguments):
    try:
        return decode(*arguments)
    except sp.DataError:
        return None


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_videos(kind):
    rng, refused = random.Random(0), 0
    for key in range(ROUNDS):
        data, clip = mutated(rng, video(kind)), rng.choice(CLIPS)
        result, again = outcome(clip, data, key), outcome(clip, data, key)
        refused += result is None
        assert again is None if result is None else again["frames"].equal(result["frames"])
        if key % 10 == 0 and (stored := outcome(sp.Video(16), data)):
            assert sp.Clip(1)(stored).shape[:2] == (1, 3)
    assert 0 < refused < ROUNDS


@pytest.mark.parametrize("kind", KINDS)
def test_cut_videos(kind):
    rng, data = random.Random(0), video(kind)
    whole = CLIPS[0](data, 0)["frames"]
    for _ in range(ROUNDS):
        cut = data[: rng.randrange(len(data))]
        result = outcome(CLIPS[0], cut, 0)
        # Fragments are whole videos at each boundary, and the start of a box tells nothing.
        is_whole = kind == "fragments" and b"moof" in data[len(cut) - 4 : len(cut) + 8]
        assert result is None or is_whole or result["frames"].equal(whole)
