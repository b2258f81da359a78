"""The decoders for a dataset's cameras."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...codecs import Decoder, FullImage
from ...codecs.image.decoder import ImageDecoder
from ...codecs.image.geometry import Shape
from ...codecs.video import frames_at
from ...codecs.video.containers import pyav
from ...core.field import FieldSpec
from ...errors import DataError, UsageError
from ...storage import Shard
from ...storage.source import UnreadableError
from .meta import read_info


def decoders_of(
    shards: Sequence[Shard], fields: Mapping[str, FieldSpec], image: Any, tolerance: float
) -> dict[str, Decoder | None]:
    """Choose each camera's decoder. Other fields get None, or "index" would be parsed."""
    features = read_info(shards).features
    cameras = [
        n for n, each in features.items() if n in fields and each.dtype in ("image", "video")
    ]
    chosen = image if isinstance(image, Mapping) else dict.fromkeys(cameras, image)
    if unknown := [name for name in chosen if name not in cameras]:
        raise UsageError(f"image names {unknown[0]!r}; choose from {cameras}")
    decoders: dict[str, Decoder | None] = dict.fromkeys(fields)
    for name in cameras:
        if not isinstance(decoder := chosen.get(name), ImageDecoder | None):
            raise UsageError(
                "image takes an image decoder, such as RandomResizedCrop(224), or "
                f"FullImage().then(function); not {decoder!r}"
            )
        if features[name].dtype == "image":
            decoders[name] = decoder or FullImage(mode="keep")
        else:
            pyav()
            window = fields.get(f"{name}_is_pad", FieldSpec()).shape or (1,)
            decoders[name] = Frames(window[0], features[name].size, decoder, tolerance)
    return decoders


@dataclass(frozen=True, repr=False)
class Frames(Decoder):
    """Decodes the frames of a `Moment` or of a window of them. A single frame has no time axis."""

    releases_gil = channels_last = True

    count: int
    size: Shape
    """The height and width of the video's frames, according to the metadata."""
    image: ImageDecoder | None
    tolerance: float

    def __repr__(self) -> str:
        return f"Frames({self.image!r})"

    @property
    def spec(self) -> FieldSpec:  # type: ignore[override]
        one = self.image.spec if self.image else FieldSpec(np.dtype(np.uint8), (*self.size, 3))
        return FieldSpec(one.dtype, one.shape and (self.count,) * (self.count > 1) + one.shape)

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return bool(self.image and self.image.is_random)

    @property
    def functions(self) -> Sequence[Any]:  # type: ignore[override]
        return self.image.functions if self.image else []

    def decode(self, source: Any, key: int, out: Any = None) -> Any:
        moments = source if isinstance(source, list) else [source]
        camera, episode, _ = moments[0]
        path, video = camera.open(episode)
        seconds = [moment.second for moment in moments]
        rounding = float(np.spacing(np.float32(max(seconds))))  # LeRobot's times are float32
        try:
            frames = frames_at(
                video,
                seconds,
                max(self.tolerance, rounding),
                image=self.image,
                key=key,
                out=out if out is None or self.count > 1 else out[None],
                span=camera.span(episode),
            )
        except UnreadableError:
            raise
        except DataError as error:
            raise DataError(f"{path}: {error}") from error
        return out if out is not None else frames if self.count > 1 else frames[0]
