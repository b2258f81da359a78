"""The workloads. Each is a map-style dataset, from which every format is written."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from PIL import Image

from .robot import EPISODE, POLICIES

CROP = 224
QUALITY = 90
MAX_SIDE = 500
PIXELS_SIDE = 256
TIMM_POLICY = "rand-m9-mstd0.5-inc1"
SOUND_RATE, SOUND_SECONDS = 16_000, 5
SIGMAS = (0.1, 2.0)
CLIP_FRAMES, CLIP_STEP, CLIP_SCALE = 16, 2, (0.5, 1.0)


class View(NamedTuple):
    """One view of `recipes/self_supervised.py`, for the peers. The last two are chances."""

    size: int
    scale: tuple[float, float]
    interpolation: str
    jitter: tuple[float, float, float, float]
    blur: float
    solarize: float = 0


_DINO = View(CROP, (0.4, 1), "bicubic", (0.4, 0.4, 0.2, 0.1), blur=1)
VIEWS = {
    "simclr": [View(CROP, (0.08, 1), "bilinear", (0.8, 0.8, 0.8, 0.2), blur=0.5)] * 2,
    "dino": [
        _DINO,
        _DINO._replace(blur=0.1, solarize=0.2),
        *[_DINO._replace(size=96, scale=(0.05, 0.4), blur=0.5)] * 8,
    ],
}
# Batches of views are small, so that the slowest peer makes several in a turn.
RECIPE_BATCHES = {"randaugment": 64, "timm": 64, "simclr": 32, "dino": 16}

Epochs = Callable[[], Iterable[Any]]
"""What a loader is to the harness: each call gives the batches of one more epoch."""


@dataclass(frozen=True)
class Workload:
    name: str
    count: int
    batch: int
    arrays: dict[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)
    """With neither arrays nor photos, the samples are texts."""
    photos: tuple[Path, ...] = ()
    """Repeated up to `count`. A photo's label is its position, so that it can be recognised."""
    folder: Path = Path()
    """Holds one folder for each format."""
    recipe: str = "crop"
    """What is done to photos: crop and flip, "clip" of a video, or one of `RECIPE_BATCHES`."""

    @property
    def fields(self) -> list[str]:
        return list(self.arrays) or ["image" if self.photos else "text", "label"]

    @property
    def buffer(self) -> int:
        """Our shuffle buffer, in samples."""
        return max(8, self.count // 4)

    @property
    def peer_buffer(self) -> int:
        """Smaller than ours, which spares the peers that fill theirs sample by sample."""
        return min(1000, max(8, self.count // 16))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not 0 <= index < self.count:
            raise IndexError(index)
        if self.photos:
            return {"image": self.photos[index % len(self.photos)].read_bytes(), "label": index}
        if not self.arrays:
            return {"text": _text(index), "label": index}
        return {
            name: np.array(array[index]) if array.ndim > 1 else array.item(index)
            for name, array in self.mapped.items()
        }

    @cached_property
    def mapped(self) -> dict[str, np.ndarray]:
        return map_arrays(self, self.folder / "npy")

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "mapped"}


@dataclass(frozen=True)
class Sounds(Workload):
    """An epoch takes equally many segments of each file."""

    files: int = 48
    seconds: int = 60
    rate: int = 44_100
    channels: int = 2

    def path(self, index: int) -> Path:
        return self.folder / "flac" / f"{index}.flac"


def _text(index: int) -> str:
    """Up to 4,000 characters of made-up words, whose frequencies follow Zipf's law."""
    start, length = divmod(xxhash.xxh32_intdigest(b"%d" % index), 4000)
    return _words()[start : start + length]


@cache
def _words() -> str:
    return " ".join(f"{word:x}" for word in np.random.default_rng(0).zipf(1.2, 1 << 19) % 100_000)


def map_arrays(workload: Workload, folder: Path) -> dict[str, np.ndarray]:
    return {
        name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in workload.arrays
    }


def workloads(data: Path, photos: Path | None, quick: bool) -> dict[str, Workload]:
    """The workloads by name. Quick ones are far too small to be compared with published figures."""
    files = photo_files(data, photos)
    records = {"image": ("uint8", (32, 32, 3)), "label": ("int64", ())}
    latents = {"text": ("float16", (77, 768)), "latent": ("float16", (4, 64, 64))}
    full = [
        Workload("photos", 4096, 64, photos=files),
        Workload("robot", 8 * EPISODE, 16, photos=files),
        Workload("records", 200_000, 256, records),
        Workload("latents", 8000, 64, latents),
        Workload("volumes", 256, 4, {"volume": ("float32", (128, 128, 128))}),
        # Each of these fills two row groups of about 100 MB.
        Workload("columns", 1_600_000, 8192, {f"x{n}": ("float32", ()) for n in range(30)}),
        Workload("wide", 48_000, 2048, {f"x{n}": ("float32", ()) for n in range(1000)}),
        Workload("texts", 96_000, 256),
    ]
    sized = [replace(each, count=each.count // 16) for each in full] if quick else full
    found = {each.name: replace(each, folder=data / _folder_name(each)) for each in sized}
    films = files[:: max(1, len(files) // 8)][: 4 if quick else 8]
    clips = Workload("clips", 16 if quick else 128, 4, photos=films, recipe="clip")
    found["clips"] = replace(clips, folder=data / _folder_name(clips))
    for recipe, batch in RECIPE_BATCHES.items():
        found[recipe] = replace(found["photos"], recipe=recipe, batch=batch)
    music = Sounds("flac-44k", 768, 16)
    music = replace(music, count=24, batch=8, files=12, seconds=8) if quick else music
    for each in (music, replace(music, name="flac-16k", rate=SOUND_RATE, channels=1)):
        found[each.name] = replace(each, folder=data / _folder_name(each))
    return found | {policy: replace(found["robot"], recipe=policy) for policy in POLICIES}


def _folder_name(workload: Workload) -> str:
    content = repr([workload.arrays, [(p.name, p.stat().st_size) for p in workload.photos]])
    return f"{workload.name}-{workload.count}-{xxhash.xxh32_hexdigest(content.encode())}"


def photo_files(data: Path, photos: Path | None) -> tuple[Path, ...]:
    """The photos in a folder, or else drawn ones."""
    return _photos_in(photos or _draw_photos(data / "drawn"))[:4096]


def _photos_in(folder: Path) -> tuple[Path, ...]:
    paths = sorted(p for p in folder.resolve().rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        raise SystemExit(f"There are no JPEG files under {folder}.")
    return tuple(paths)


def _draw_photos(folder: Path) -> Path:
    """Stand-ins for photos: smooth noise, each picture in a colour of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for index in range(32):
        pixels = (rng.integers(0, 96, (48, 64, 3)) + rng.integers(0, 160, 3)).astype(np.uint8)
        Image.fromarray(pixels).resize((500, 375)).save(folder / f"{index:02}.jpg", quality=QUALITY)
    return folder
