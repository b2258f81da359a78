"""timm's RandAugment, as its policy strings describe it."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ..codecs.image.operation import Draws, Step
from ..errors import UsageError
from . import color, spatial
from .arguments import Fill, Interpolation

_MEAN_COLOR = (124, 116, 104)
_SMOOTH: tuple[Interpolation, ...] = ("bilinear", "bicubic")
_SECTION = re.compile(r"(mmax|m|n|inc)(\d{1,3})|(mstd|p)(\d+\.?\d*)|(t)(weights|3aw|3a)")

_NAMES = (
    *("AutoContrast", "Equalize", "Invert", "Rotate", "Posterize", "Solarize", "SolarizeAdd"),
    *("Color", "Contrast", "Brightness", "Sharpness", "ShearX", "ShearY"),
    *("TranslateX", "TranslateY"),
)
_THREE = ("Solarize", "Desaturate", "GaussianBlur")
_WEIGHTS = {
    "weights": dict(zip(_NAMES, (5, 1, 1, 60, 1, 1, 1, 5, 1, 1, 5, 40, 40, 20, 20), strict=True)),
    "3aw": dict(zip(_NAMES, (1, 1, 1, 3, 1, 6, 0, 1, 1, 1, 1, 2, 2, 0, 0), strict=True))
    | {"Desaturate": 6, "GaussianBlur": 6},
}


@dataclass(frozen=True)
class Policy:
    """The sections of a policy string. Magnitudes are on timm's scale, from 0 to 10."""

    names: tuple[str, ...]
    """The operations to draw from. Each name is repeated as often as its weight says."""
    repeats: bool
    """Whether an image may draw an operation twice."""
    count: int
    chance: float
    magnitude: float
    deviation: float
    most: float
    increasing: bool
    """Whether every operation grows stronger with the magnitude."""

    def steps(
        self,
        draws: Draws,
        height: int,
        width: int,
        interpolation: Interpolation | None,
        fill: Fill | None,
    ) -> list[Step]:
        names: list[str] = []
        while len(names) < self.count:
            if (name := draws.choice(self.names)) not in names or self.repeats:
                names.append(name)
        steps: list[Step] = []
        for name in names:
            if draws.chance(self.chance):
                level, sign, smooth = (
                    self._level(draws),
                    draws.choice((1, -1)),
                    draws.choice(_SMOOTH),
                )
                if matrix := _matrix(name, sign * level, height, width):
                    paint = _MEAN_COLOR if fill is None else fill
                    steps.append(spatial.Warp(matrix, interpolation or smooth, paint))
                else:
                    steps.append(self._step(name, level, sign))
        return steps

    def _level(self, draws: Draws) -> float:
        """Draw a magnitude, and divide it by 10."""
        if self.deviation > 100:
            magnitude = draws.uniform(0, self.magnitude)
        else:
            magnitude = self.magnitude + self.deviation * draws.normal()
        return max(0, min(magnitude, self.most)) / 10

    def _step(self, name: str, level: float, sign: int) -> Step:
        match name:
            case "AutoContrast":
                return color.autocontrast
            case "Equalize":
                return color.equalize
            case "Invert":
                return color.INVERT
            case "Posterize":
                return color.posterize(4 - int(level * 4) if self.increasing else int(level * 4))
            case "Solarize":
                threshold = min(256, int(level * 256))
                return color.solarize(256 - threshold if self.increasing else threshold)
            case "SolarizeAdd":
                return color.solarize_add(min(128, int(level * 110)))
            case "Desaturate":
                return color.saturation(0.5 - 0.5 * min(1, level))
            case "GaussianBlur":
                return spatial.Blur(0.1 + 1.9 * min(1, level), (15, 15))
        factor = max(0.1, 1 + sign * level * 0.9) if self.increasing else level * 1.8 + 0.1
        return color.ENHANCERS[name](factor)


def _matrix(name: str, level: float, height: int, width: int) -> spatial.Matrix | None:
    match name:
        case "Rotate":
            return spatial.affine((width / 2, height / 2), -30 * level)
        case "ShearX":
            return 1, level * 0.3, 0, 0, 1, 0
        case "ShearY":
            return 1, 0, 0, level * 0.3, 1, 0
        case "TranslateX":
            return 1, 0, level * 0.45 * width, 0, 1, 0
        case "TranslateY":
            return 1, 0, 0, 0, 1, level * 0.45 * height
    return None


@functools.lru_cache(64)
def parse(text: str) -> Policy:
    kind, *sections = text.split("-")
    matches = [match for section in sections if (match := _SECTION.fullmatch(section))]
    given: Mapping[str, str] = dict(tuple(filter(None, match.groups())) for match in matches)  # type: ignore[misc]
    if kind != "rand" or len(given) < len(sections):
        raise UsageError(
            f"{text!r} is not a RandAugment policy of timm's. That is 'rand' and, each at most "
            "once, sections such as -m9, -n2, -mstd0.5, -mmax15, -inc1, -p0.5, and -tweights, "
            "-t3a or -t3aw"
        )
    names: tuple[str, ...] = _THREE if "t" in given else _NAMES
    if weights := _WEIGHTS.get(given.get("t", "")):
        names = tuple(name for name, weight in weights.items() for _ in range(weight))
    count = int(given.get("n", 2))
    if weights and count > len(set(names)):
        raise UsageError(f"{text!r} draws {count} different operations from {len(set(names))}")
    return Policy(
        names,
        repeats=not weights,
        count=count,
        chance=float(given.get("p", 0.5)),
        magnitude=int(given.get("m", 10)),
        deviation=float(given.get("mstd", 0)),
        most=int(given.get("mmax", 0)) or 10,
        increasing="t" in given or int(given.get("inc", 0)) > 0,
    )
