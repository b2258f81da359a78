"""Decoders made of other decoders: several views of one image, and one decoder for each epoch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._util import validate
from ..._util.randomness import derive
from ...core.collate import collate
from ...core.field import UNKNOWN, FieldSpec, common_spec
from ...errors import DataError, UsageError
from ..decoder import Decoder, Spec, allocate, filled, key_for, present
from .decoder import ImageDecoder, is_clip
from .jpeg.crop import pixels_decoded
from .read import Shared, file_bytes
from .resizing import ResizingDecoder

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

    releases_gil = channels_last = zero_copy = True

    def __init__(self, /, **views: ImageDecoder | Sequence[ImageDecoder]) -> None:
        if not views:
            raise UsageError("Views() needs a view, as in Views(big=RandomResizedCrop(224))")
        self._views = {n: list(v) if isinstance(v, Sequence) else v for n, v in views.items()}
        self.decoders: dict[Path, ImageDecoder] = {}
        for name, view in self._views.items():
            decoders = view if isinstance(view, list) else [view]
            if not decoders or not all(isinstance(d, ImageDecoder) for d in decoders):
                raise UsageError(f"the view {name!r} must be an image decoder or a list of them")
            if len({(d.base.shape, d.mode) for d in decoders}) > 1:
                raise UsageError(
                    f"the decoders of the view {name!r} differ in size or mode; give each kind a "
                    "name of its own"
                )
            for number, decoder in enumerate(decoders):
                self.decoders[(name, number) if view is decoders else (name,)] = decoder
        self.spec = {name: _spec_of(view) for name, view in self._views.items()}
        self.functions = [fn for each in self.decoders.values() for fn in each.functions]

    def __call__(self, source: Any, key: int | None = None) -> Any:
        """Decode the views of one image as tensors. Equal keys give equal views.

        >>> import shardpipes as sp
        >>> sp.Views(a=sp.Resize(3))(np.zeros((30, 40, 3), np.uint8), key=7)["a"].shape
        torch.Size([3, 3, 4])
        """
        key = key_for(self, key)
        if (out := allocate(self.spec_for(source), np.empty)) is not None:
            return present(self, self.prepare(source, key)(out))
        source = source if is_clip(source) else Shared(source)
        found = {path: d(source, derive(key, *path)) for path, d in self.decoders.items()}
        return {
            name: collate([found[name, number] for number in range(len(view))])
            if isinstance(view, list)
            else found[name,]
            for name, view in self._views.items()
        }

    def decode(self, source: Any, key: int, out: Any = None) -> Any:
        return self(source, key) if out is None else self.prepare(source, key)(out)

    def prepare(self, source: Any, key: int) -> Callable[[Any], Any]:
        views = [(path, d, derive(key, *path)) for path, d in self.decoders.items()]
        by_parts = _is_cheaper_by_parts(source, [view[1:] for view in views])

        def job(out: Any) -> Any:
            image = source if by_parts else Shared(source)
            jobs = [decoder.prepare(image, own_key) for _, decoder, own_key in views]
            for (path, _, _), fill in zip(views, jobs, strict=True):
                target = out[path[0]][path[1:]]
                filled(target, fill(target))
            return out

        return job

    def spec_for(self, source: Any) -> Spec:
        """Return the spec of the views of one value. It is unknown for a list of frames.

        >>> import shardpipes as sp
        >>> sp.Views(a=[sp.Resize((3, 4))] * 2).spec_for(b"a file")["a"].shape
        (2, 3, 4, 3)
        """
        return UNKNOWN if is_clip(source) else self.spec

    def __repr__(self) -> str:
        def shown(view: Any) -> str:
            texts = list(map(repr, view)) if isinstance(view, list) else []
            is_repeat = len(texts) > 1 and len(set(texts)) == 1
            return f"[{texts[0]}] * {len(texts)}" if is_repeat else repr(view)

        return f"Views({', '.join(f'{name}={shown(v)}' for name, v in self._views.items())})"


def _spec_of(view: ImageDecoder | list[ImageDecoder]) -> FieldSpec:
    if not isinstance(view, list):
        return view.spec
    one = common_spec([decoder.spec for decoder in view])
    return FieldSpec(one.dtype, one.shape and (len(view), *one.shape))


def _is_cheaper_by_parts(source: Any, views: list[tuple[ImageDecoder, int]]) -> bool:
    """Whether to decode an excerpt for each view. Only the file and the keys decide."""
    if (data := file_bytes(source)) is None:
        return False
    cost = 0
    for decoder, key in views:
        base = decoder.base
        if not isinstance(base, ResizingDecoder) or (layout := base._layout(data)) is None:
            return False
        try:
            box = decoder.geometry(layout.height, layout.width, key).box
        except DataError:
            return False
        cost += pixels_decoded(layout, box) + _EXCERPT_PIXELS
        if cost > 1.25 * layout.height * layout.width + _EXCERPT_PIXELS:
            return False  # The factor is for the slower, exact decode and resize of the whole.
    return True


class ByEpoch:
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
        self.schedule = {start: schedule[start] for start in starts}

    def at(self, epoch: int) -> ImageDecoder | Views:
        """Return the decoder for `epoch`.

        >>> import shardpipes as sp
        >>> sp.ByEpoch({0: sp.Resize(8), 2: sp.Resize(16)}).at(5)
        Resize(16)
        """
        validate.check_int("epoch", epoch, 0)
        return self.schedule[max(start for start in self.schedule if start <= epoch)]

    def __repr__(self) -> str:
        return f"ByEpoch({self.schedule})"
