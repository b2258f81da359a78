"""Masks, boxes and keypoints, which are cropped, resized and flipped with their image."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from ..._util import validate
from ..._util.wording import typed_repr
from ...core.collate import to_array
from ...core.field import UNKNOWN, FieldSpec
from ...errors import DataError, UsageError
from ..extensions import checked_dtype
from ..image.decoder import ImageDecoder
from ..image.exif import upright_size
from ..image.geometry import Shape, has_proportions
from ..image.limits import check_size
from ..image.read import read_header
from . import outlines
from .placement import ImagePlacement

BoxFormat = Literal["xyxy", "xywh", "cxcywh"]
CanvasSize = tuple[float, float] | str | None

_MAX_FRACTION = 1.05  # Exported labels often overshoot a little.
# Row vectors in each format, times these, give the corners.
_TO_CORNERS: dict[str, NDArray[Any]] = {
    "xyxy": np.eye(4),
    "xywh": np.kron([[1, 1], [0, 1]], np.eye(2)),
    "cxcywh": np.kron([[1, 1], [-0.5, 0.5]], np.eye(2)),
}


@dataclass(frozen=True, repr=False)
class Target(ABC):
    """A field that belongs to the image in the field `of`."""

    of: str = "image"

    def __post_init__(self) -> None:
        if not isinstance(self.of, str):
            raise UsageError(f'of must name the image\'s field, such as "image", not {self.of!r}')
        if not isinstance(size := getattr(self, "canvas_size", None), str | None):
            vars(self)["canvas_size"] = checked_canvas_size(size, UsageError)

    def _spec(self, image: ImageDecoder) -> FieldSpec:
        return FieldSpec(ragged=True)

    def _is_per_box(self, value: Any) -> bool:
        """Whether `value` has an entry for each box of its image."""
        return False

    def _map_size(self, value: Any, max_pixels: int) -> Shape | None:
        """Return the height and width of `value`, if it is a map with no orientation of its own."""
        return None

    def _again(self) -> "Target":
        """Return the target that takes this one's results in a later `decode`."""
        return replace(self, canvas_size=None) if hasattr(self, "canvas_size") else self  # type: ignore[call-arg]

    @abstractmethod
    def _move(self, value: Any, placement: ImagePlacement, out: Any) -> NDArray[Any]: ...

    __repr__ = typed_repr


@dataclass(frozen=True, repr=False)
class Mask(Target):
    """For `decode`: a map of classes or depths, as (H, W), cropped as its image is.

    Each value is that of the nearest stored pixel. The map may have another resolution.

    Args:
        of: The image's field.
        fill: The value of the padding.
        dtype: Of the result, such as `torch.int64`. By default, the stored one.
        stretch: Accept a map with other proportions than its image.

    >>> import shardpipes as sp
    >>> sample = {"image": np.zeros((4, 8, 3), np.uint8), "mask": np.array([[1, 2]])}
    >>> fields = {"image": sp.ResizeAndPad((2, 2)), "mask": sp.Mask(fill=-1)}
    >>> sp.from_iterable([sample]).decode(fields).peek()["mask"].tolist()
    [[1, 2], [-1, -1]]
    """

    _: KW_ONLY
    fill: float = 0
    dtype: Any = None
    stretch: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.fill, numbers.Real):
            raise UsageError(f"fill must be a number, not {self.fill!r}")
        vars(self)["fill"] = np.asarray(self.fill).item()
        if self.dtype is not None:
            vars(self)["dtype"] = checked_dtype(self.dtype).name
            self._check_fill(np.dtype(self.dtype))

    def _check_fill(self, dtype: np.dtype[Any]) -> None:
        if not _holds(dtype, np.array(self.fill)):
            raise UsageError(f"fill={self.fill} does not fit {dtype}; give Mask() a wider dtype=")

    def _spec(self, image: ImageDecoder) -> FieldSpec:
        return FieldSpec(self.dtype, image.base.shape) if self.dtype else UNKNOWN

    def _map_size(self, value: Any, max_pixels: int) -> Shape | None:
        size, metadata = read_header(value, max_pixels)
        return size if metadata.orientation <= 1 else None

    def _move(self, value: Any, placement: ImagePlacement, out: Any) -> NDArray[Any]:
        values = placement.read(value, self.stretch, self.fill)
        if self.dtype is None:
            self._check_fill(values.dtype)
        elif not _holds(np.dtype(self.dtype), values):
            raise DataError(f"the mask's {values.dtype} values do not fit dtype={self.dtype}")
        canvas = placement.geometry.canvas
        mask: NDArray[Any] = np.empty(canvas, self.dtype or values.dtype) if out is None else out
        placement.geometry.pad(mask, self.fill)[...] = values
        return mask


@dataclass(frozen=True, repr=False)
class InstanceMasks(Target):
    """For `decode`: a mask of 0 and 1 for each object, as uint8 (N, H, W).

    The field is an (N, H, W) array, or a list with an image, COCO's polygons or COCO's run-length
    code for each object. Masks are dropped with the `Boxes` of their image.

    Args:
        of: The image's field.
        canvas_size: For polygons, as in `Boxes`.
        stretch: Accept masks with other proportions than their image.

    >>> import shardpipes as sp
    >>> sample = {"image": np.zeros((2, 3, 3), np.uint8), "masks": [[[0, 0, 2, 0, 2, 1, 0, 1]]]}
    >>> sp.from_iterable([sample]).decode({"masks": sp.InstanceMasks()}).peek()["masks"].tolist()
    [[[1, 1, 0], [0, 0, 0]]]
    """

    _: KW_ONLY
    canvas_size: CanvasSize = None
    stretch: bool = False

    def _is_per_box(self, value: Any) -> bool:
        return True

    def _map_size(self, value: Any, max_pixels: int) -> Shape | None:
        for item in value:
            if _is_run_length_code(item):
                return item["size"][0], item["size"][1]
            if not isinstance(item, list | tuple | None):
                return Mask()._map_size(item, max_pixels)
        return None

    def _move(self, value: Any, placement: ImagePlacement, out: Any) -> NDArray[Any]:
        if not isinstance(value, list | tuple) and getattr(value, "ndim", 0) != 3:
            raise DataError("instance masks must be an (N, H, W) array, or a list of N masks")
        visible = placement.geometry.visible
        masks = np.zeros((len(value), *placement.geometry.canvas), np.uint8)
        for mask, item in zip(map(visible.of, masks), value, strict=True):
            if item is None or (isinstance(item, list | tuple) and not item):
                raise DataError(
                    "an object has no segmentation: no polygon, run-length code or image. Give it "
                    "one, or leave out the masks"
                )
            if isinstance(item, list | tuple):
                is_flat = isinstance(item[0], numbers.Real)
                polygons = [_polygon(each, placement) for each in ([item] if is_flat else item)]
                if not getattr(placement.decoder.base, "is_exact", False):
                    for corners in map(placement.points, polygons):
                        outlines.fill_polygon(mask, corners - (visible.left, visible.top))
                    continue
                item = _drawn_as_coco(polygons, placement.first)
            elif _is_run_length_code(item):
                item = outlines.from_runs(item, placement.decoder.max_pixels)
            mask[...] = placement.read(item, self.stretch) != 0
        return masks


@dataclass(frozen=True, repr=False)
class Boxes(Target):
    """For `decode`: (N, 4) boxes, as float32 x1, y1, x2, y2 in the pixels of the decoded image.

    Boxes are clipped to the crop. One that has left it becomes four zeros, or is dropped.

    Args:
        of: The image's field.
        format: How the boxes are stored. torchvision's `BoundingBoxes` keep their own.
        canvas_size: The height and width in which the coordinates are given, if not the
            image's before any shrinking; or a field that holds them. `(1, 1)` is for fractions.
        drop_with: Drop the boxes that have left the crop, and their entries in these fields.
        min_size: A box has left the crop if less than this remains of its height or width.

    >>> import shardpipes as sp
    >>> sample = {"image": np.zeros((8, 16, 3), np.uint8), "boxes": [[0, 0, 2, 2], [6, 1, 14, 3]]}
    >>> fields = {"image": sp.CenterCrop(8), "boxes": sp.Boxes(drop_with=["labels"])}
    >>> found = sp.from_iterable([{**sample, "labels": [5, 7]}]).decode(fields).peek()
    >>> found["boxes"].tolist(), found["labels"]
    ([[2.0, 1.0, 8.0, 3.0]], [7])
    """

    _: KW_ONLY
    format: BoxFormat = "xyxy"
    canvas_size: CanvasSize = None
    drop_with: Sequence[str] | None = None
    min_size: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.check_choice("format", self.format, *get_args(BoxFormat))
        if not (isinstance(self.min_size, int | float) and self.min_size >= 0):
            raise UsageError(f"min_size must be a number from 0, not {self.min_size!r}")
        if (names := self.drop_with) is not None:
            if not isinstance(names, Sequence):
                raise UsageError(f'drop_with names fields, as in ["labels"], not {names!r}')
            vars(self)["drop_with"] = (names,) if isinstance(names, str) else tuple(names)

    def _corners(
        self, value: Any, placement: ImagePlacement
    ) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Return the clipped boxes, and a mask of those that are still in the crop."""
        boxes = _numbers(value, "boxes")
        boxes = boxes.reshape(-1, 4) if boxes.shape in ((0,), (4,)) else boxes
        if boxes.shape[1:] != (4,):
            raise DataError(f"boxes must have the shape (N, 4), not {boxes.shape}")
        corners = (boxes @ _TO_CORNERS[self._format(value)]).reshape(-1, 2, 2)
        if (corners[:, 1] < corners[:, 0]).any():
            raise DataError(f"a box ends before it starts. Is format={self.format!r} right?")
        _check_fractions(boxes, placement, "boxes")
        _check_inside(corners, placement)
        top, left, height, width = placement.geometry.visible
        moved = np.sort(placement.points(corners), 1)
        moved = moved.clip((left, top), (left + width, top + height)).astype(np.float32)
        sides = moved[:, 1] - moved[:, 0]
        return moved.reshape(-1, 4), np.asarray(((sides >= self.min_size) & (sides > 0)).all(1))

    def _again(self) -> Target:
        return replace(self, format="xyxy", canvas_size=None)

    def _format(self, value: Any) -> str:
        name = value.format.name.lower() if hasattr(value, "canvas_size") else self.format
        validate.check_choice("the format of boxes", name, *get_args(BoxFormat))
        return name

    def _move(self, value: Any, placement: ImagePlacement, out: Any) -> NDArray[Any]:
        boxes, stays = self._corners(value, placement)
        boxes[~stays] = 0
        if hasattr(value, "canvas_size"):
            boxes = boxes @ np.linalg.inv(_TO_CORNERS[self._format(value)])
        return boxes.astype(np.float32, copy=False)


@dataclass(frozen=True, repr=False)
class Keypoints(Target):
    """For `decode`: (K, 2) or (N, K, 2) points, as float32 x, y in the decoded image's pixels.

    A third number is the visibility, as in COCO. It becomes 0 where a point has left the crop.
    The points of N objects are dropped with the `Boxes` of their image.

    Args:
        of: The image's field.
        flip_pairs: The points that swap in a mirrored image, such as the left and the right eye.
            It is needed if the decoder flips; pass `[]` if none do.
        canvas_size: As in `Boxes`.

    >>> import shardpipes as sp
    >>> sample = {"image": np.zeros((8, 16, 3), np.uint8), "points": [[6, 2, 1], [1, 2, 1]]}
    >>> fields = {"image": sp.CenterCrop(8), "points": sp.Keypoints()}
    >>> sp.from_iterable([sample]).decode(fields).peek()["points"].tolist()
    [[2.0, 2.0, 1.0], [-3.0, 2.0, 0.0]]
    """

    _: KW_ONLY
    flip_pairs: Sequence[tuple[int, int]] | None = None
    canvas_size: CanvasSize = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.flip_pairs is None:
            return
        pairs = np.array(self.flip_pairs, object)
        points = [validate.check_int("a point of flip_pairs", point, 0) for point in pairs.flat]
        if points and (pairs.shape[1:] != (2,) or len(set(points)) < len(points)):
            raise UsageError(f"flip_pairs must be pairs of different points, not {self.flip_pairs}")
        vars(self)["flip_pairs"] = tuple(zip(points[::2], points[1::2], strict=True))

    def _spec(self, image: ImageDecoder) -> FieldSpec:
        return UNKNOWN

    def _is_per_box(self, value: Any) -> bool:
        return np.ndim(value) != 2

    def _move(self, value: Any, placement: ImagePlacement, out: Any) -> NDArray[Any]:
        points = _numbers(value, "keypoints", finite=False)
        if points.shape == (0,):
            return np.empty((0, 0, 3), np.float32)
        if points.ndim not in (2, 3) or points.shape[-1] not in (2, 3):
            raise DataError(f"keypoints must be (K, 2 or 3) or (N, K, 2 or 3), not {points.shape}")
        _check_fractions(points[..., :2], placement, "keypoints")
        xy = placement.points(points[..., :2])
        if points.shape[-1] == 3:
            top, left, height, width = placement.geometry.visible
            xy[points[..., 2] == 0] = 0
            points[..., 2] *= ((xy >= (left, top)) & (xy <= (left + width, top + height))).all(-1)
        points[..., :2] = xy
        if self.flip_pairs and points.size:
            pairs = np.array(self.flip_pairs)
            if pairs.max() >= points.shape[-2]:
                raise DataError(f"flip_pairs names point {pairs.max()}, of {points.shape[-2]}")
            if placement.mirrors:
                points[..., pairs, :] = points[..., pairs[:, ::-1], :]
        return points.astype(np.float32)


def target_for(value: Any, of: str) -> Target:
    """Choose the target for one of torchvision's `BoundingBoxes`, `KeyPoints` or `Mask`."""
    kind = type(value).__name__
    if kind == "Mask":
        is_stack = value.ndim == 3 and (len(value) != 1 or value.dtype == torch.bool)
        return InstanceMasks(of) if is_stack else Mask(of)
    return Boxes(of) if kind == "BoundingBoxes" else Keypoints(of)


def _is_run_length_code(item: Any) -> bool:
    return isinstance(item, Mapping) and "counts" in item


def _polygon(value: Any, placement: ImagePlacement) -> NDArray[np.float64]:
    corners = _numbers(value, "a polygon")
    if corners.size % 2:
        raise DataError(f"a polygon must hold pairs of x and y, not {corners.size} numbers")
    _check_fractions(corners, placement, "polygons")
    return corners.reshape(-1, 2)


def _drawn_as_coco(polygons: list[NDArray[Any]], placement: ImagePlacement) -> NDArray[Any]:
    """Draw polygons at the size that they were made for, or for fractions at the image's."""
    given = placement.canvas_size
    size = upright_size(placement.size, placement.orientation)
    if min(given) > 2 and has_proportions(whole := (round(given[0]), round(given[1])), size):
        size = whole
    check_size(*size, placement.decoder.max_pixels, "the mask")
    mask = np.zeros(size, np.uint8, order="F")
    for corners in polygons:
        outlines.fill_polygon_as_coco(mask, corners * np.divide(size, given)[::-1])
    return mask


def _check_fractions(values: NDArray[Any], placement: ImagePlacement, what: str) -> None:
    first = placement.first
    if first.is_stated or min(first.canvas_size) <= 2 or (values > _MAX_FRACTION).any():
        return
    if (values % 1 > 0).any():  # not a DataError, or on_error= would skip every sample
        raise UsageError(
            f"the {what} lie within one pixel, so they seem to be fractions of the image's size, "
            "as in YOLO's labels. Pass canvas_size=(1, 1), or for pixels the image's size."
        )


def _check_inside(corners: NDArray[Any], placement: ImagePlacement) -> None:
    """Refuse a box that starts beyond its image, unless the user has said how large that is."""
    first = placement.first
    height, width = first.canvas_size
    if first.is_stated or not (corners[:, 0] > (width, height)).any():
        return
    fix = "If the image was shrunk, give Boxes() its first size as canvas_size="
    if first.orientation > 4:
        fix = "If boxes describe the upright photo, give its decoder exif_transpose=True"
    raise DataError(f"a box lies beyond its image of {width} x {height} pixels. {fix}")


def _numbers(value: Any, what: str, finite: bool = True) -> NDArray[np.float64]:
    array = np.array(to_array(value.cpu()) if isinstance(value, torch.Tensor) else value, float)
    if finite and not np.isfinite(array).all():
        raise DataError(f"{what} must hold finite numbers, not {value!r:.80}")
    return array


def checked_canvas_size(value: Any, error: type[Exception]) -> tuple[float, float]:
    sides = np.asarray(value)
    if sides.shape != (2,) or sides.dtype.kind not in "iuf" or not (sides > 0).all():
        raise error(f"canvas_size must be a height and a width, not {value!r:.80}")
    return sides[0].item(), sides[1].item()


def _holds(dtype: np.dtype[Any], values: NDArray[Any]) -> bool:
    if dtype.kind not in "biu" or np.can_cast(values.dtype, dtype):
        return True
    with np.errstate(invalid="ignore"):
        return bool((values.astype(dtype) == values).all())
