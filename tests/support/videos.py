"""Small videos of many kinds, and their frames as a plain decode from the start gives them."""

import functools
import io
import os
import struct
from fractions import Fraction

import av
import numpy as np


def pictures(count, height=48, width=64):
    """Smooth colours that drift, and a square that moves: no two frames are alike."""
    y, x = np.mgrid[:height, :width]
    for n in range(count):
        waves = [np.sin((x + n) / 9), np.sin((y - n) / 7), np.sin((x + y + 2 * n) / 13)]
        pixels = (128 + 80 * np.stack(waves, -1)).astype(np.uint8)
        pixels[8:20, n % (width - 12) :][:, :12] += 40
        yield pixels


def encode(codec="libx264", container="mp4", count=40, size=(48, 64), *, pix_fmt="yuv420p",
           times=None, options=None, mux=None, sound=False, skip=0, all_keys=False,
           **settings):  # fmt: skip
    """`times` are in milliseconds. The first `skip` packets are left out."""
    with av.open(buffer := io.BytesIO(), "w", container, mux or {}) as file:
        stream = file.add_stream(codec, 25, options or {})
        coder = stream.codec_context
        coder.height, coder.width, coder.pix_fmt, coder.thread_count = *size, pix_fmt, 1
        for name, value in settings.items():
            setattr(coder, name, value)
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        audio = sound and file.add_stream("aac", 8000, layout="mono")
        packets = []
        for n, pixels in enumerate(pictures(count, *size)):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = n if times is None else int(times[n])
            packets += stream.encode(frame)
        packets = (packets + stream.encode(None))[skip:]
        for packet in packets if all_keys else ():
            packet.is_keyframe = True
        if audio:
            wave = np.sin(np.arange(320 * count, dtype=np.float32))[None]
            frame = av.AudioFrame.from_ndarray(wave, "fltp", "mono")
            frame.sample_rate, frame.pts = 8000, 0
            packets += audio.encode(frame) + audio.encode(None)
        file.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    if hasattr(os, "sched_setscheduler"):  # under root, SVT-AV1 takes a real-time priority
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return buffer.getvalue()


@functools.cache
def film(container, codec, seconds, rate=16_000):
    """Frame `n` has the brightness `2 * n`, and the stereo sound rises by 0.2 a second."""
    with av.open(buffer := io.BytesIO(), "w", container) as file:
        video = file.add_stream("mpeg4", 25, {"qmax": "1", "qmin": "1"})
        video.width = video.height = 32
        sound, step = file.add_stream(codec, rate, layout="stereo"), rate // 25
        for n in range(25 * seconds):
            file.mux(video.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), 2 * n, "u1"))))
            wave = np.tile(np.arange(n * step, n * step + step) / (5 * rate), (2, 1))
            frame = av.AudioFrame.from_ndarray(wave.astype("f4"), "fltp", "stereo")
            frame.sample_rate, frame.pts = rate, n * step
            file.mux(sound.encode(frame))
        file.mux(video.encode() + sound.encode())
    return buffer.getvalue()


def x264(params, **arguments):
    return encode(options={"x264-params": f"keyint=12:scenecut=0:{params}"}, **arguments)


def x265(params, **arguments):
    options = {"x265-params": f"keyint=12:log-level=none:pools=none:{params}", "preset": "fast"}
    return encode("libx265", options=options, size=(64, 64), **arguments)


def turned(video, a, b, c, d):
    """An mp4 with this display matrix."""
    at = video.index(b"tkhd") + 44
    matrix = struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)
    return video[:at] + matrix + video[at + 36 :]


def trimmed(video, frames, milliseconds):
    """An mp4 whose edit list starts this many frames later, and lasts this long."""
    at = video.index(b"elst") + 12
    (start,) = struct.unpack_from(">i", video, at + 4)
    return (
        video[:at] + struct.pack(">Ii", milliseconds, int(start + 512 * frames)) + video[at + 8 :]
    )


UNEVEN = np.random.default_rng(0).choice([10, 33, 40, 250], 40).cumsum()
_B = "bframes=3:b-adapt=0"
KINDS = {
    "b-frames": lambda: x264(_B),
    "open GOP": lambda: x264(f"{_B}:open-gop=1:keyint=10"),
    "open GOP, cut": lambda: x264(f"{_B}:open-gop=1:keyint=10", container="matroska", skip=9),
    "no first keyframe": lambda: x264("bframes=0", skip=5),
    "intra refresh": lambda: x264("intra-refresh=1:bframes=0"),
    "intra refresh, b-frames": lambda: x264("intra-refresh=1:keyint=4"),
    "interlaced": lambda: x264("interlaced=1"),
    "variable rate": lambda: x264(_B, times=UNEVEN),
    "variable rate, mkv": lambda: x264(_B, times=UNEVEN, container="matroska"),
    "late start": lambda: x264(_B, times=5000 + 40 * np.arange(40)),
    "trimmed": lambda: trimmed(x264(_B), 15, 610),
    "trimmed between frames": lambda: trimmed(x264(_B), 3.5, 1000),
    "negative delays": lambda: x264(_B, mux={"movflags": "negative_cts_offsets"}),
    "no edit list": lambda: x264(_B, mux={"use_editlist": "0"}),
    "fragments": lambda: x264(_B, mux={"movflags": "frag_keyframe+empty_moov"}),
    "mov with sound": lambda: x264(_B, container="mov", sound=True),
    "10 bits": lambda: x264(_B, pix_fmt="yuv420p10le"),
    "odd 4:4:4": lambda: x264(_B, pix_fmt="yuv444p", size=(49, 67)),
    "BT.709": lambda: x264(_B, colorspace=1),
    "full range": lambda: x264(_B, pix_fmt="yuvj420p"),
    "RGB": lambda: encode("libx264rgb", pix_fmt="rgb24", gop_size=12),
    "HEVC": lambda: x265(""),
    "HEVC in layers": lambda: x265("temporal-layers=3:b-adapt=0"),
    "VP9, odd and full": lambda: encode("libvpx-vp9", size=(49, 67), gop_size=12, color_range=2),
    "VP8": lambda: encode("libvpx", "webm", gop_size=12),
    "AV1": lambda: encode("libsvtav1", size=(64, 64), gop_size=12, options={"preset": "12"}),
    "MPEG-4, avi": lambda: encode("mpeg4", "avi", gop_size=12, max_b_frames=2),
    "false keyframes": lambda: encode("mpeg4", "avi", gop_size=12, max_b_frames=2, all_keys=True),
    "false keyframes, H.264": lambda: x264(_B, all_keys=True),
    "false keyframes, VP9": lambda: encode("libvpx-vp9", gop_size=12, all_keys=True),
    "MPEG-4, mp4": lambda: encode("mpeg4", gop_size=12, max_b_frames=2),
    "H.264, avi": lambda: x264(_B, container="avi"),
    "MJPEG": lambda: encode("mjpeg", "avi", pix_fmt="yuvj422p"),
    "ProRes": lambda: encode("prores_ks", "mov", pix_fmt="yuv422p10le"),
    "live recording": lambda: x264(_B, container="matroska", mux={"live": "1"}, sound=True),
    "FFV1": lambda: encode("ffv1", "matroska"),
    "MPEG-2": lambda: encode("mpeg2video", "matroska", gop_size=12, max_b_frames=2),
}


@functools.cache
def video(kind="b-frames"):
    return KINDS[kind]()


@functools.cache
def plain(data):
    """All the frames, as (T, H, W, 3), and their times."""
    with av.open(io.BytesIO(data)) as file:
        file.streams.video[0].codec_context.thread_count = 1
        frames = list(file.decode(video=0))
    # Unless it is told, PyAV 15 takes every frame for BT.601 of limited range.
    old = av.__version__ < "17"
    told = [{"src_color_range": f.color_range, "dst_colorspace": 5} if old else {} for f in frames]
    pixels = [f.to_ndarray(format="rgb24", **how) for f, how in zip(frames, told, strict=True)]
    return np.stack(pixels), np.array([frame.time for frame in frames])


def as_array(clip):
    return clip.movedim(-3, -1).numpy()
