"""`interpolation=`, `mode=` and `Pixels`."""

import io
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support.photos import opened, photo, psnr, saved

import shardpipes as sp

PHOTO = photo(150, 203)
IMAGE = Image.fromarray(PHOTO)
DEEP = np.random.default_rng(0).integers(0, 1 << 16, (30, 40, 3), np.uint16)
FILES = {
    "stored": sp.Jpeg()(PHOTO),
    "grey": saved(IMAGE.convert("L"), quality=90),
    "png": saved(PHOTO, "PNG"),
    "alpha": saved(np.dstack([PHOTO, PHOTO[..., 0]]), "PNG"),
    "palette": saved(IMAGE.quantize(50), "PNG", transparency=3),
    "pixels": sp.Pixels()(PHOTO),
}


def in_mode(data, mode):
    return (Image.open(io.BytesIO(data)) if mode == "RGBA" else opened(data)).convert(mode)


def by_pillow(crop, data, key):
    image = in_mode(data, crop.mode)
    top, left, height, width = crop.box(image.height, image.width, key)
    how = Image.Resampling[crop.interpolation.upper()]
    bands = image.crop((left, top, left + width, top + height)).split()
    pixels = np.dstack([band.resize(crop.shape[::-1], how) for band in bands])
    return pixels[:, ::-1] if crop.flips(key) else pixels


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_modes_and_interpolations_are_pillows(name, mode):
    data = FILES[name]
    whole = np.atleast_3d(in_mode(data, mode))
    assert np.array_equal(sp.FullImage(mode=mode).decode(data), whole)
    for how, floor in [("bilinear", 34), ("bicubic", 42), ("nearest", 99)]:
        crop = sp.RandomResizedCrop((64, 128), flip=True, mode=mode, interpolation=how)
        for key in range(6):
            assert psnr(crop.decode(data, key), by_pillow(crop, data, key)) > floor
        batch = sp.from_iterable([{"x": data}] * 2).decode({"x": crop}).batch(2).peek()
        assert batch["x"].shape == (2, len(mode), 64, 128)


def test_a_bicubic_center_crop_is_torchvisions():
    functional = pytest.importorskip("torchvision.transforms.functional")
    theirs = functional.center_crop(functional.resize(IMAGE, 117, Image.Resampling.BICUBIC), 112)
    ours = sp.CenterCrop(112, resize=117, interpolation="bicubic").decode(FILES["png"])
    assert np.abs(ours.astype(int) - np.asarray(theirs)).max() <= 2


@pytest.mark.parametrize(
    ("data", "values"),
    [
        (saved(DEEP[..., 0], "PNG"), DEEP[..., :1]),
        (saved(DEEP[..., 0].astype(">u2"), "TIFF"), DEEP[..., :1]),
        (saved(DEEP[..., 0] / np.float32(7), "TIFF"), DEEP[..., :1] / np.float32(7)),
        (cv2.imencode(".png", DEEP[..., ::-1])[1].tobytes(), DEEP),
        (cv2.imencode(".tif", DEEP[..., ::-1])[1].tobytes(), DEEP),
        (b"P5 2 1 20\n\x03\x14", np.array([[[3], [20]]], np.uint8)),
        (b"P5 1 1 4095\n\x01\x02", np.array([[[258]]], np.uint16)),
        (FILES["palette"], np.atleast_3d(IMAGE.quantize(50))),
        (saved(DEEP[..., 0] > 9999, "PNG"), (DEEP[..., :1] > 9999).astype(np.uint8)),
        (FILES["grey"], np.atleast_3d(Image.open(io.BytesIO(FILES["grey"])))),
        (DEEP.astype(">i4"), DEEP.astype(np.int32)),
        (torch.ones(7, 3, 4), np.ones((3, 4, 7), np.float32)),
    ],
    ids=range(12),
)
def test_keep_gives_the_stored_values(data, values):
    pipe = sp.from_iterable([{"x": data}] * 2).decode({"x": sp.FullImage(mode="keep")})
    found = pipe.batch(2).peek()["x"][1].numpy().transpose(1, 2, 0)
    assert found.dtype == values.dtype and np.array_equal(found, values)
    double = sp.Resize(2 * min(values.shape[:2]), mode="keep", interpolation="nearest")
    assert np.array_equal(double.decode(data), values.repeat(2, 0).repeat(2, 1))


STACK = np.random.default_rng(0).integers(0, 1 << 32, (6, 5, 7), np.uint32)
BANDS = np.moveaxis(STACK, 0, -1)


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (STACK.astype("u2"), {}, STACK),
        (STACK.astype("u1").reshape(2, 3, 5, 7), {"imagej": True}, STACK),
        (STACK.astype("f4"), {"compression": "lzw", "bigtiff": True}, STACK),
        (BANDS.astype("u2"), {"planarconfig": "contig", "photometric": "minisblack"}, STACK),
        (STACK[:3].astype("u2"), {"planarconfig": "separate", "photometric": "rgb"}, STACK[:3]),
        (BANDS[..., :4].astype("u1"), {"photometric": "rgb", "extrasamples": [0]}, STACK[:4]),
        (BANDS[..., :4].astype("u1"), {"photometric": "rgb", "extrasamples": [1]}, STACK[:4]),
        (BANDS[..., :3].astype("f4"), {"photometric": "rgb", "compression": "zlib"}, STACK[:3]),
        (np.stack(np.split(BANDS, 2, -1)).astype("u1"), {"photometric": "rgb"}, STACK),
        (STACK[0].astype("u1"), {"photometric": "miniswhite"}, STACK[:1]),
        (STACK[:2], {"extratags": [(274, 3, 1, 6)]}, np.rot90(STACK[:2], -1, (1, 2))),
        *((STACK[0].astype(kind), {}, STACK[:1]) for kind in ["u4", "i4", "i2", "i1", "f8"]),
    ],
    ids=range(16),
)
def test_keep_gives_all_pages_and_bands_of_a_tiff(stored, options, expected):
    pytest.importorskip("tifffile").imwrite(file := io.BytesIO(), stored, **options)
    found = sp.FullImage(mode="keep")(file.getvalue()).numpy()
    assert found.dtype == stored.dtype and np.array_equal(found, expected.astype(stored.dtype))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_keep_skips_a_tiffs_thumbnail_and_refuses_other_pages_and_cuts():
    def with_page(**options):
        with pytest.importorskip("tifffile").TiffWriter(file := io.BytesIO()) as writer:
            writer.write(STACK[0], metadata=None)
            writer.write(STACK[0, :2], metadata=None, **options)
        return file.getvalue()

    keep, pages = sp.FullImage(mode="keep"), [Image.fromarray(p.astype("u2")) for p in STACK]
    assert np.array_equal(keep(with_page(subfiletype=1)), STACK[:1])
    with pytest.raises(sp.DataError, match="differ in size"):
        keep(with_page())
    data = saved(pages[0], "TIFF", save_all=True, append_images=pages[1:])
    assert np.array_equal(keep(data), STACK.astype("u2"))
    for size in range(20, len(data) - 20, 13):
        with pytest.raises(sp.DataError):
            keep(data[:size])


def test_keep_blends_depths_but_not_palettes():
    shrunk = sp.Resize((15, 20), mode="keep").decode(saved(DEEP[..., 0], "PNG"))[..., 0]
    expected = Image.fromarray(DEEP[..., 0].astype(np.float32)).resize((20, 15), 2)
    assert shrunk.dtype == np.uint16 and np.abs(shrunk - np.asarray(expected)).max() < 0.6
    with pytest.raises(sp.UsageError, match='interpolation="nearest"'):
        sp.Resize(20, mode="keep")(FILES["palette"])


def test_new_options_are_checked_and_shown():
    crop = sp.Resize(8, mode="L", interpolation="bicubic")
    assert repr(crop) == "Resize(8, mode='L', interpolation='bicubic')"
    for options in [{"mode": "BGR"}, {"interpolation": "lanczos"}]:
        with pytest.raises(sp.UsageError, match="must be one of"):
            sp.Resize(8, **options)


def test_pixels_are_an_ordinary_file_that_decodes_by_default(tmp_path):
    sp.write_paged([{"photo": FILES["png"]}] * 3, tmp_path, encode={"photo": sp.Pixels(100)})
    stored = sp.list_shards(tmp_path).read_paged()
    pixels = np.asarray(Image.open(io.BytesIO(stored.peek()["photo"])))
    assert psnr(pixels, np.asarray(IMAGE.resize((100, 74), 2))) > 48
    assert np.array_equal(stored.decode().peek()["photo"].permute(1, 2, 0), pixels)
    with pytest.raises(sp.DataError, match="truncated"):
        sp.Resize((8, 8))(FILES["pixels"][:-1])


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_pixels_keep_the_orientation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(PHOTO, "PNG", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    for stored in [sp.Pixels()(data), sp.Pixels(exif_transpose=True)(data)]:
        assert np.array_equal(sp.FullImage().decode(stored), upright)
    assert np.array_equal(sp.FullImage(exif_transpose=False).decode(sp.Pixels()(data)), PHOTO)


def test_pixels_of_version_1_stay_as_they_are():
    golden = (Path(__file__).parents[1] / "golden" / "pixels_v1.ppm").read_bytes()
    pixels = np.arange(72, dtype=np.uint8).reshape(4, 6, 3)
    assert np.array_equal(sp.FullImage().decode(golden), pixels)
    assert sp.Pixels()(pixels) == golden


def test_pixels_of_version_2_tell_their_first_size():
    header = b"P6\n#shardpipes 2 orientation 1 from 12 8\n6 4\n255\n"
    assert sp.Pixels(6)(np.zeros((8, 12, 3), np.uint8)) == header + bytes(72)
    sample = sp.from_iterable([{"image": header + bytes(72), "boxes": [[2, 2, 12, 8]]}])
    assert sample.decode({"boxes": sp.Boxes()}).peek()["boxes"].tolist() == [[1, 1, 6, 4]]
