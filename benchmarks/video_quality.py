"""What storing with `Video` costs in size and quality, and what it saves on a clip."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import shardpipes as sp

from . import command, machine
from .contenders.video import SECONDS, film
from .workloads import CLIP_FRAMES, CLIP_SCALE, CLIP_STEP, CROP, workloads

SETTINGS = {
    "As they are": None,
    "`Video()`": sp.Video(),
    "`Video(crf=18)`": sp.Video(crf=18),
    "`Video(crf=28)`": sp.Video(crf=28),
    "`Video(256)`": sp.Video(256),
}
_RANDOM = sp.Clip(CLIP_FRAMES, step=CLIP_STEP, image=sp.RandomResizedCrop(CROP, CLIP_SCALE))
_MIDDLE = sp.Clip(32, start="center", image=sp.Resize((CROP, CROP)), mask=True)


def measure(videos: list[bytes], encode: sp.Video | None) -> dict[str, Any]:
    start = time.process_time()
    stored = list(map(encode, videos)) if encode else videos
    encoded = time.process_time()
    clips = [_RANDOM(video, key).shape for key in range(8) for video in stored]
    decoded = time.process_time()
    pairs = zip(stored, videos, strict=True)
    errors = [
        (_MIDDLE(a)["frames"].float() - _MIDDLE(b)["frames"]).square().mean() for a, b in pairs
    ]
    return {
        "Size": sum(map(len, stored)) / sum(map(len, videos)),
        "PSNR at 224 x 224, dB": float(10 * np.log10(255**2 / np.mean(errors))) if encode else "",
        "CPU ms a clip": 1000 * (decoded - encoded) / len(clips),
        "CPU s to store a video": (encoded - start) / len(videos) if encode else "",
    }


def main() -> None:
    parser = command.parser(__spec__.name, __doc__)
    parser.add_argument("videos", nargs="*", type=Path, help="by default, made from the photos")
    options = parser.parse_args()
    machine.pin()
    torch.set_num_threads(1)
    photos = workloads(options.data, options.photos, options.quick)["clips"].photos
    videos = [path.read_bytes() for path in options.videos]
    videos = videos or [film(photo, 2 if options.quick else SECONDS) for photo in photos[:3]]
    lines = [{"Stored": name} | measure(videos, encode) for name, encode in SETTINGS.items()]
    command.publish("video_quality", {"Storing videos": lines}, options)


if __name__ == "__main__":
    main()
