import contextlib
import io
import os
import random

import numpy as np
import pytest
from PIL import Image
from support.photos import photo, saved

from shardpipes import DataError, FullImage, Jpeg, RandomResizedCrop, Resize, from_iterable

pytestmark = [pytest.mark.fuzz, pytest.mark.filterwarnings("ignore")]

ROUNDS = 600 * int(os.environ.get("FUZZ_SCALE", 1))
PHOTO = photo(70, 90)
FILES = {
    "stored": Jpeg()(PHOTO),
    "plain": saved(PHOTO),
    "restarts": saved(PHOTO, subsampling=0, restart_marker_blocks=4),
    "grey": saved(PHOTO[..., 0], restart_marker_rows=1),
    "progressive": saved(PHOTO, progressive=True),
    "cmyk": saved(Image.fromarray(PHOTO).convert("CMYK"), comment="hello", xmp=b"<x/>"),
    **{name: saved(PHOTO[:20, :20], name) for name in ["tga", "pcx", "sgi", "dds"]},
    "png": saved(PHOTO[:20, :20], "PNG"),
}


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(min(len(data), rng.choice([260, 700, len(data)])) or 1)
        other = rng.randrange(len(data) or 1)
        noise = rng.choice(
            [rng.randbytes(1), b"\0", b"\xff", bytes([255, rng.randrange(192, 256)])]
        )
        match rng.randrange(8):
            case 0:
                del data[at : at + rng.randrange(1, 200)]
            case 1:
                data[at:at] = data[other : other + rng.randrange(1, 200)]
            case 2:
                data[at:] = b"\xff\xd9"
            case _:
                data[at : at + len(noise)] = noise
    return bytes(data)


@pytest.mark.parametrize("name", FILES)
def test_damaged_images_decode_or_raise_data_errors(name):
    rng = random.Random(name)
    decoders = [RandomResizedCrop(48, flip=True), Resize((9, 9)), FullImage(exif_transpose=True)]
    for key in range(ROUNDS):
        data, decoder = mutated(FILES[name], rng), rng.choice(decoders)
        job = decoder.prepare(data, key)
        with contextlib.suppress(DataError):
            assert job(None).shape[2] == 3


@pytest.mark.parametrize("name", ["stored", "plain", "restarts", "grey"])
def test_no_pixel_of_an_earlier_image_shows_through_a_damaged_one(name):
    rng, crop = random.Random(name), RandomResizedCrop(40, scale=(0.2, 0.3))
    whole = RandomResizedCrop(200, scale=(1, 1), ratio=(1, 1))

    def decode_after(earlier, data, key):
        whole.decode(earlier, key)
        with contextlib.suppress(DataError):
            return crop.decode(data, key)

    earlier = [saved(np.full((200, 200), shade, np.uint8)) for shade in (0, 255)]
    for key in range(ROUNDS // 2):
        data = mutated(FILES[name], rng)
        assert np.array_equal(*(decode_after(image, data, key) for image in earlier))


@pytest.mark.parametrize("extension", ["npy", "npz", "json", "ten"])
def test_damaged_fields_decode_or_raise_data_errors(extension):
    file, rng = io.BytesIO(), random.Random(extension)
    if extension == "ten":
        pytest.importorskip("webdataset.tenbin").write(file, [np.arange(30)])
    elif extension == "json":
        file.write(b'{"a": [1, 2.5, "three", {"b": null}]}')
    else:
        (np.save if extension == "npy" else np.savez_compressed)(file, np.arange(30))
    assert not isinstance(
        from_iterable([{extension: file.getvalue()}]).decode().peek()[extension], bytes
    )
    for _ in range(ROUNDS):
        with contextlib.suppress(DataError):
            list(from_iterable([{extension: mutated(file.getvalue(), rng)}]).decode())
