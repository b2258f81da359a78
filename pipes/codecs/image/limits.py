"""How large an image may be."""

from ...errors import DataError

MAX_PIXELS = 178_956_970  # Pillow's limit too
MAX_SIDE = 65_500  # as in libjpeg


def check_size(height: int, width: int, max_pixels: int, what: str = "the image") -> None:
    if not 0 < height * width <= max_pixels or height > MAX_SIDE or width > MAX_SIDE:
        raise DataError(
            f"{what} is {width} x {height} pixels; it must have at most {MAX_SIDE:,} on a side, "
            f"and 1 to {max_pixels:,} in all. To allow more in all, pass max_pixels="
        )
