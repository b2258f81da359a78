"""Videos made from the photos, and PyAV and torchcodec in a DataLoader."""

import functools
import io
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

import shardpipes as sp

from ..workloads import CLIP_FRAMES, CLIP_SCALE, CLIP_STEP, CROP, Epochs, Workload

HEIGHT, WIDTH, RATE, SECONDS = 360, 640, 30, 10
_SPAN = (CLIP_FRAMES - 1) * CLIP_STEP + 1


def footage(photo: Path, count: int) -> Iterator[np.ndarray]:
    """A shaky camera that pans, turns and zooms over a photo, with moving parts and grain."""
    rng = np.random.default_rng(photo.stat().st_size)
    scene = np.asarray(
        Image.open(photo).convert("RGB").resize((800, 600), Image.Resampling.BICUBIC)
    )
    parts = [scene[y : y + 90, x : x + 120] for y, x in rng.integers(500, size=(3, 2))]
    grain = rng.integers(0, 6, (HEIGHT + 64, WIDTH + 64, 1), np.uint8).repeat(3, 2)
    phases, speeds = rng.uniform(0, 6.3, 10), rng.uniform(0.01, 0.04, 10)
    for number in range(count):
        waves = np.sin(phases + speeds * number)
        camera = cv2.getRotationMatrix2D((400, 300), 3 * waves[0], 1.1 + 0.1 * waves[1])
        camera[:, 2] += 60 * waves[2:4] - (80, 120) + rng.normal(0, 0.4, 2)
        frame = cv2.warpAffine(scene, camera, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REFLECT)
        for part, (down, across) in zip(parts, waves[4:].reshape(3, 2) + 1, strict=True):
            y, x = int(down * 135), int(across * 260)
            frame[y : y + 90, x : x + 120] = part
        y, x = rng.integers(64, size=2)
        yield cv2.add(frame, grain[y : y + HEIGHT, x : x + WIDTH])


def film(photo: Path, seconds: int = SECONDS) -> bytes:
    """With x264's defaults, as `ffmpeg -i in out.mp4` writes it."""
    with av.open(buffer := io.BytesIO(), "w", "mp4") as file:
        stream = file.add_stream("libx264", RATE, height=HEIGHT, width=WIDTH, thread_count=1)
        for pixels in footage(photo, seconds * RATE):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode(None))
    return buffer.getvalue()


def write(workload: Workload, folder: Path, *, encode: bool = False) -> None:
    @functools.cache
    def video(number: int) -> bytes:
        if encode:
            return sp.Video()(workload.folder / f"videos/{number}.mp4")
        return film(workload.photos[number], SECONDS if len(workload.photos) > 4 else 2)

    for index in range(workload.count):
        (folder / f"{index}.mp4").write_bytes(video(index % len(workload.photos)))


def _resized(frames: torch.Tensor, box: Any) -> torch.Tensor:
    top, left, height, width = box
    cropped = frames[:, :, top : top + height, left : left + width]
    return torch.nn.functional.interpolate(cropped, (CROP, CROP), mode="bilinear", antialias=True)


def _box(height: int, width: int) -> Any:
    return sp.RandomResizedCrop(CROP, CLIP_SCALE).box(height, width, random.getrandbits(63))


def _pyav(path: Path, native: bool) -> torch.Tensor:
    """Seek, decode on one thread, and convert only the frames of the clip."""
    with av.open(path) as file:
        stream = file.streams.video[0]
        stream.thread_count = 1
        period = int(1 / (stream.average_rate * stream.time_base))
        first = stream.start_time + period * random.randrange(stream.frames - _SPAN + 1)
        top, left, height, width = box = _box(stream.height, stream.width)
        if native:  # FFmpeg crops and resizes, before it converts the colours
            graph = av.filter.Graph()
            graph.threads = 1
            graph.link_nodes(
                graph.add_buffer(template=stream),
                graph.add("crop", f"{width}:{height}:{left}:{top}"),
                graph.add("scale", f"{CROP}:{CROP}:flags=bilinear"),
                graph.add("format", "rgb24"),
                graph.add("buffersink"),
            ).configure()
        convert = functools.partial(av.video.reformatter.VideoReformatter().reformat, threads=1)
        file.seek(first, stream=stream)
        frames = []
        for frame in file.decode(stream):
            if frame.pts >= first + len(frames) * CLIP_STEP * period:
                if native:
                    graph.push(frame)
                frames.append(
                    (graph.pull() if native else convert(frame, format="rgb24")).to_ndarray()
                )
                if len(frames) == CLIP_FRAMES:
                    break
    clip = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
    return clip if native else _resized(clip, box)


def _torchcodec(path: Path, native: bool) -> torch.Tensor:
    from torchcodec import transforms
    from torchcodec.decoders import VideoDecoder

    box = _box(HEIGHT, WIDTH)
    steps = [transforms.RandomCrop(box[2:]), transforms.Resize((CROP, CROP))] if native else None
    decoder = VideoDecoder(path, seek_mode="approximate", transforms=steps)
    first = random.randrange(len(decoder) - _SPAN + 1)
    clip = decoder.get_frames_in_range(first, first + _SPAN, CLIP_STEP).data
    return clip if native else _resized(clip, box)


class _Clips:
    def __init__(self, folder: Path, count: int, decoder: str, native: bool) -> None:
        self.folder, self.count, self.native = folder, count, native
        self.decode = {"pyav": _pyav, "torchcodec": _torchcodec}[decoder]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Any]:
        clip = self.decode(self.folder / f"{index}.mp4", self.native)
        # Collating copies quickest in the order in which the pixels lie.
        return {"video": clip.permute(0, 2, 3, 1), "label": index}


def load(workload: Workload, folder: Path, *, decoder: str, native: bool, workers: int) -> Epochs:
    clips = _Clips(folder, workload.count, decoder, native)
    loader = DataLoader(clips, workload.batch, True, num_workers=workers, persistent_workers=True)
    return lambda: loader
