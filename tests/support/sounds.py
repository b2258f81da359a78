"""Sound files, made from a seed."""

import functools
import io

import av
import numpy as np
import soundfile

FORMATS = {
    "wav": {"format": "WAV"},
    "flac": {"format": "FLAC"},
    "mp3": {"format": "MP3", "bitrate_mode": "VARIABLE", "compression_level": 0.5},
    "cbr.mp3": {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.7},
    "low.mp3": {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.97},
    "ogg": {"format": "OGG", "subtype": "VORBIS"},
    "opus": {"format": "OGG", "subtype": "OPUS", "compression_level": 0.4},
}


@functools.cache
def sound(kind, seconds=3.0, rate=48_000, channels=2, seed=0, **options):
    """A rising tone in noise, which is nowhere like another place or another channel."""
    time = np.arange(round(seconds * rate))[:, None] / rate
    noise = np.random.default_rng(seed).normal(0, 0.05, (len(time), channels))
    samples = noise + 0.4 * np.sin((900 + 500 * np.arange(channels)) * time * (1 + time / 9))
    settings = {**FORMATS.get(kind, {}), **options}
    with soundfile.SoundFile(file := io.BytesIO(), "w", rate, channels, **settings) as out:
        for start in range(0, len(samples), 1 << 14):  # libvorbis puts a write on the stack
            out.write(samples[start : start + (1 << 14)])
    return file.getvalue()


def plain(data):
    """What soundfile decodes in one go, as (channels, samples)."""
    return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0].T


def without_tag(mp3):
    """An MP3 without its first frame, which says how long it is."""
    return mp3[mp3.index(mp3[:2], 100) :]


def without_length(flac):
    """A FLAC as it is written to a pipe."""
    return flac[:21] + bytes([flac[21] & 0xF0, 0, 0, 0, 0]) + flac[26:]


def by_ffmpeg(container, codec, seconds=3.0, rate=48_000, **options):
    with av.open(buffer := io.BytesIO(), "w", container) as file:
        stream = file.add_stream(codec, rate, options, layout="stereo")
        samples = np.ascontiguousarray(plain(sound("wav", seconds, rate)))
        frame = av.AudioFrame.from_ndarray(samples, "fltp", "stereo")
        frame.sample_rate, frame.pts = rate, 0
        file.mux(stream.encode(frame) + stream.encode(None))
    return buffer.getvalue()


def delayed(ogg, granules, flags=0xFF):
    """An Ogg file whose times start elsewhere than at 0, and that has only these `flags`."""
    pages = []
    while ogg:
        size = 27 + ogg[26] + sum(ogg[27 : 27 + ogg[26]])
        page, ogg = bytearray(ogg[:size]), ogg[size:]
        if (time := int.from_bytes(page[6:14], "little", signed=True)) > 0:
            page[6:14] = (time + granules).to_bytes(8, "little")
        page[5] &= flags
        page[22:26], crc = bytes(4), 0
        for byte in page:
            crc ^= byte << 24
            for _ in range(8):
                crc = crc << 1 ^ (0x104C11DB7 if crc >> 31 else 0)
        page[22:26] = crc.to_bytes(4, "little")
        pages.append(page)
    return b"".join(pages)
