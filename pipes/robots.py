"""Opening a LeRobot dataset, for the recipe of that name and for copies of it."""

from typing import Any

from .codecs import Decoder
from .formats.lerobot import LEROBOT, decoders_of, find_info
from .pipe import Pipe
from .sources import list_shards


def open_lerobot(
    source: Any, image: Any = None, *, tolerance_s: float = 1e-4, **options: Any
) -> tuple[Pipe, dict[str, Decoder | None]]:
    """Return the frames of a LeRobot dataset, not yet decoded, and the fields for their `decode`.

    Args:
        source: The dataset's folder or URL.
        image: An image decoder for all cameras, or a dict with one for each of some.
        tolerance_s: How far a video's frame may lie from its time.
        options: `delta_timestamps`, `episodes` and `features`, as in `recipes.lerobot.frames`.

    >>> frames, decoders = open_lerobot("hf://datasets/lerobot/pusht")  # doctest: +SKIP
    >>> frames.shuffle(10_000).decode(decoders).batch(64)  # doctest: +SKIP
    """
    info = find_info(source)
    stored = list_shards(info).read(LEROBOT, tolerance_s=tolerance_s, **options)
    return stored, decoders_of(info, stored._chain.traits.fields, image, tolerance_s)
