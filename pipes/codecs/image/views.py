"""Decoders made of other decoders: several views of one image, and one decoder for each epoch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._util import validate
from ..._util.randomness import derive
from ...core.collate import collate
from ...errors import DataError, UsageError
from ..decoder import Decoder, filled
from .decoder import ImageDecoder, _is_clip
from .jpeg.crop import pixels_decoded
from .read import Shared, file_bytes

Path = tuple[str] | tuple[str, int]

# The cost of cutting an excerpt and starting libjpeg on it, as a number of decoded pixels.
_EXCERPT_PIXELS = 8_000


class Views(Decoder):
    """Several independent views of one image, as a dict.

    The image is read once. It is decoded once for all views, or for each only under its crop,
    whichever decodes less.

    Args:
        views: For each name an image decoder, which gives (C, H, W); or a list of V decoders of
            one size and mode, which gives (V, C, H, W).

    >>> import shardpipes as sp
    >>> views = sp.Views(big=sp.RandomResizedCrop(16), small=[sp.RandomResizedCrop(8)] * 4)
    >>> samples = sp.from_iterable([{"image": np.zeros((30, 40, 3), np.uint8)}] * 2)
    >>> samples.decode({"image": views}).batch(2).peek()["image"]["small"].shape
    torch.Size([2, 4, 3, 8, 8])
    """

    releases_gil = zero_copy = True

    def __init__(self, /, **views: ImageDecoder | Sequence[ImageDecoder]) -> None:
        if not views:
            raise UsageError("Views() needs a view, as in Views(big=RandomResizedCrop(224))")
        self._views = {n: list(v) if isinstance(v, Sequence) else v for n, v in views.items()}
        self._decoders: dict[Path, ImageDecoder] = {}
        for name, view in self._views.items():
            decoders = view if isinstance(view, list) else [view]
            if not decoders or not all(isinstance(d, ImageDecoder) for d in decoders):
                raise UsageError(f"the view {name!r} must be an image decoder or a list of them")
            if len({(d._base.shape, d.mode) for d in decoders}) > 1:
                raise UsageError(
                    f"the decoders of the view {name!r} differ in size or mode; give each kind a "
                    "name of its own"
                )
            for number, decoder in enumerate(decoders):
                self._decoders[(name, number) if view is decoders else (name,)] = decoder

    def __call__(self, source: Any, key: int | None = None) -> Any:
        """The views of one image as tensors. Equal keys give equal views.

        >>> import shardpipes as sp
        >>> sp.Views(a=sp.Resize(3))(np.zeros((30, 40, 3), np.uint8), key=7)["a"].shape
        torch.Size([3, 3, 4])
        """
        key = self._key(key)
        if self._fits(source):
            memory = self._empty(np.empty, ())
            return self._present(self.prepare(source, key)(memory))
        source = source if _is_clip(source) else Shared(source)
        found = {path: d(source, derive(key, *path)) for path, d in self._decoders.items()}
        return {
            name: collate([found[name, number] for number in range(len(view))])
            if isinstance(view, list)
            else found[name,]
            for name, view in self._views.items()
        }

    def decode(self, source: Any, key: int, out: Any = None) -> Any:
        return self(source, key) if out is None else self.prepare(source, key)(out)

    def prepare(self, source: Any, key: int) -> Callable[[Any], Any]:
        views = [(path, d, derive(key, *path)) for path, d in self._decoders.items()]
        by_parts = _is_cheaper_by_parts(source, [view[1:] for view in views])

        def job(out: Any) -> Any:
            image = source if by_parts else Shared(source)
            jobs = [decoder.prepare(image, own_key) for _, decoder, own_key in views]
            for (path, _, _), fill in zip(views, jobs, strict=True):
                target = out[path[0]][path[1:]]
                filled(target, fill(target))
            return out

        return job

    @property
    def _user_functions(self) -> list[Any]:
        return [fn for decoder in self._decoders.values() for fn in decoder._user_functions]

    def _fits(self, source: Any) -> bool:
        return all(decoder._fits(source) for decoder in self._decoders.values())

    def _empty(self, allocate: Callable[..., Any], counts: tuple[int, ...]) -> Any:
        return {
            name: view[0]._empty(allocate, (*counts, len(view)))
            if isinstance(view, list)
            else view._empty(allocate, counts)
            for name, view in self._views.items()
        }

    def _present(self, result: Any) -> Any:
        return {path[0]: d._present(result[path[0]]) for path, d in self._decoders.items()}

    def __repr__(self) -> str:
        def shown(view: Any) -> str:
            texts = list(map(repr, view)) if isinstance(view, list) else []
            is_repeat = len(texts) > 1 and len(set(texts)) == 1
            return f"[{texts[0]}] * {len(texts)}" if is_repeat else repr(view)

        return f"Views({', '.join(f'{name}={shown(v)}' for name, v in self._views.items())})"


def _is_cheaper_by_parts(source: Any, views: list[tuple[ImageDecoder, int]]) -> bool:
    """Whether to decode an excerpt for each view. Only the file and the keys decide."""
    if (data := file_bytes(source)) is None:
        return False
    cost = 0
    for decoder, key in views:
        if (layout := decoder._layout(data)) is None:
            return False
        try:
            box = decoder._geometry(layout.height, layout.width, key).box
        except DataError:
            return False
        cost += pixels_decoded(layout, box) + _EXCERPT_PIXELS
        if cost > 1.25 * layout.height * layout.width + _EXCERPT_PIXELS:
            return False  # The factor is for the slower, exact decode and resize of the whole.
    return True


class ByEpoch(Decoder):
    """An image decoder that changes with the epoch, as for progressive resizing.

    Checkpoints hold the whole schedule, so one chain serves the whole run.

    Args:
        schedule: For some epochs, 0 among them, the decoder or `Views` from that epoch on.

    >>> import shardpipes as sp
    >>> crop = sp.ByEpoch({0: sp.RandomResizedCrop(8), 2: sp.RandomResizedCrop(16)})
    >>> pipe = sp.from_iterable([{"image": np.zeros((30, 40, 3), np.uint8)}])
    >>> pipe = pipe.decode({"image": crop})
    >>> [sample["image"].shape[-1] for epoch in range(4) for sample in pipe]
    [8, 8, 16, 16]
    """

    def __init__(self, schedule: Mapping[int, ImageDecoder | Views]) -> None:
        if not (
            isinstance(schedule, Mapping)
            and 0 in schedule
            and all(isinstance(decoder, ImageDecoder | Views) for decoder in schedule.values())
        ):
            raise UsageError(
                "ByEpoch() takes image decoders by their first epochs, from 0, such as "
                f"{{0: RandomResizedCrop(160), 30: RandomResizedCrop(224)}}; not {schedule!r}"
            )
        starts = sorted(validate.check_int("an epoch", epoch, 0) for epoch in schedule)
        self._schedule = {start: schedule[start] for start in starts}

    def at(self, epoch: int) -> ImageDecoder | Views:
        """The decoder of `epoch`.

        >>> import shardpipes as sp
        >>> sp.ByEpoch({0: sp.Resize(8), 2: sp.Resize(16)}).at(5)
        Resize(16)
        """
        validate.check_int("epoch", epoch, 0)
        return self._schedule[max(start for start in self._schedule if start <= epoch)]

    def decode(self, source: Any, key: int, out: Any = None) -> Any:
        raise UsageError("only decode() knows the epoch; elsewhere use ByEpoch(...).at(epoch)")

    @property
    def _user_functions(self) -> list[Any]:
        return [fn for decoder in self._schedule.values() for fn in decoder._user_functions]

    def __repr__(self) -> str:
        return f"ByEpoch({self._schedule})"
