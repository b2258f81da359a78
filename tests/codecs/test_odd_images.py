"""Images that are deep, large, oddly written or full of metadata: right, or refused."""

import io
import struct
import threading
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, PngImagePlugin, features
from support.photos import opened, photo, psnr, saved

import shardpipes as sp

PHOTO = photo(64, 96)
IMAGE = Image.fromarray(PHOTO)
FULL = sp.FullImage()
RAMP = np.tile(np.arange(256), (8, 1))
END = b"\xff\xd9"


@pytest.mark.parametrize(
    ("values", "format"),
    [
        *(((RAMP * 257).astype(np.uint16), name) for name in ["PNG", "TIFF", "PPM", "JPEG2000"]),
        ((RAMP * 257).astype(">u2"), "TIFF"),
        ((RAMP / 255).astype(np.float32), "TIFF"),
        (RAMP.astype(np.int32), "TIFF"),
    ],
    ids=lambda value: str(getattr(value, "dtype", value)),
)
@pytest.mark.filterwarnings("error")
def test_deep_images_keep_their_tones(values, format):
    data = saved(values, format)
    for decode in [FULL.decode, sp.Resize((8, 256)).decode, lambda d: opened(sp.Jpeg(100)(d))]:
        for source in [data, Image.open(io.BytesIO(data))]:
            assert np.abs(np.asarray(decode(source)) - RAMP[..., None]).max() <= 1


@pytest.mark.parametrize(
    ("dtype", "value", "others", "expected"),
    [("u2", 250, [0, 255, 256, 65535], 0), ("f4", 1, [0, 0.5, 1], 255), ("i4", 1, [0, 255], 1)],
)
def test_a_value_decodes_alike_whatever_else_its_image_holds(dtype, value, others, expected):
    for other in others:
        assert FULL(saved(np.array([[value, other]], dtype), "TIFF"))[0, 0, 0] == expected


@pytest.mark.parametrize("value", [np.int32(-1), np.int32(256), np.float32(2), np.float32("nan")])
def test_values_without_an_8_bit_form_are_refused(value):
    for decoder in [FULL, sp.Jpeg()]:
        with pytest.raises(sp.DataError, match="no 8-bit form"):
            decoder(saved(np.full((4, 4), value), "TIFF"))


def before(marker, extra):
    return lambda data: data.replace(marker, extra + marker, 1)


def spectral_end_of_zero(data):
    at = data.index(b"\xff\xda")
    at += data[at + 3]
    return data[:at] + b"\0" + data[at + 1 :]


QUIRKS = {
    "padding": before(b"\xff\xdb", bytes(3)),
    "spectral end": spectral_end_of_zero,
    "jfif version": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\7", 1),
    "bad profile": before(b"\xff\xdb", b"\xff\xe2\0\x12ICC_PROFILE\0\x09\x02ab"),
    "bad exif": before(b"\xff\xdb", b"\xff\xe1\0\x0cExif\0\0junk"),
    "bad photoshop": before(b"\xff\xdb", b"\xff\xed\0\x16Photoshop 3.0\x008BIM\3\xed"),
    "padding in the scan": before(b"\xff\xd0", bytes(20)),
}
JPEGS = {
    "baseline": saved(PHOTO),
    "grey": saved(PHOTO[..., 0]),
    "restarts": saved(PHOTO, restart_marker_rows=1),
    "cmyk": saved(IMAGE.convert("CMYK")),
    "progressive": saved(PHOTO, progressive=True),
}


@pytest.mark.parametrize("quirk", QUIRKS)
@pytest.mark.parametrize("name", JPEGS)
def test_a_harmless_quirk_neither_rejects_a_jpeg_nor_hides_a_cut(name, quirk):
    data = QUIRKS[quirk](JPEGS[name])
    assert np.array_equal(FULL.decode(data), opened(JPEGS[name]))
    for decoder in [FULL, sp.Resize((30, 30)), sp.Jpeg()]:
        with pytest.raises(sp.DataError, match="cut short"):
            decoder(data[:-70] + END)


@pytest.mark.parametrize(
    "trailer",
    [b"", bytes(5000), b"\xff" * 99, b"vendor" * 30, END + b"vendor", b"abc\xff\xe1\xff\xffx"],
    ids=range(6),
)
@pytest.mark.parametrize("name", JPEGS)
def test_a_whole_jpeg_may_have_a_trailer_and_no_end_marker(name, trailer):
    assert np.array_equal(FULL.decode(JPEGS[name][:-2] + trailer), opened(JPEGS[name]))


@pytest.mark.parametrize("filler", [b"", bytes(50_000), b"\xff" * 50_000, b"vendor"], ids=range(4))
@pytest.mark.parametrize("name", JPEGS)
def test_filler_does_not_make_a_cut_jpeg_whole(name, filler):
    data = JPEGS[name]
    for length in [*range(len(data) // 2, len(data) - 60, 37), data.rindex(b"\xff\xda")]:
        with pytest.raises(sp.DataError):
            FULL(data[:length] + filler)


FORMATS = ["PNG", "GIF", "BMP", "TIFF", "PPM", "WEBP", "JPEG2000", "TGA", "PCX", "SGI", "DDS"]


@pytest.mark.parametrize("format", FORMATS)
def test_pillows_flag_for_truncated_images_is_neither_obeyed_nor_changed(format, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = saved(PHOTO, format)
    assert np.array_equal(FULL.decode(data), opened(data))
    with pytest.raises(sp.DataError):
        FULL(data[: len(data) // 2])
    assert ImageFile.LOAD_TRUNCATED_IMAGES is True


def test_other_threads_still_load_truncated_images(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    cut, sizes = saved(PHOTO, "PNG")[:2000], []
    load = (image := Image.open(io.BytesIO(cut))).load

    def meanwhile():
        other = threading.Thread(target=lambda: sizes.append(opened(cut).size))
        other.start()
        other.join()
        return load()

    image.load = meanwhile
    with pytest.raises(sp.DataError, match="truncated"):
        FULL(image)
    assert sizes == [(96, 64)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("theirs", [None, 10])
def test_the_pixel_limit_is_the_decoders_and_not_pillows(theirs, monkeypatch):
    files = [*JPEGS.values(), saved(PHOTO, "PNG"), saved(PHOTO, "BMP"), IMAGE, PHOTO]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", theirs)
    for source in files:
        for make in [sp.FullImage, sp.Jpeg, lambda **limit: sp.Resize((8, 8), **limit)]:
            make(max_pixels=64 * 96)(source)
            with pytest.raises(sp.DataError, match="max_pixels="):
                make(max_pixels=64 * 96 - 1)(source)


def test_where_pillows_limit_applies_all_the_same_the_sample_is_not_blamed(monkeypatch):
    data = saved(PHOTO, "TIFF")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(sp.UsageError, match="MAX_IMAGE_PIXELS"):
        FULL(data)


def test_a_photo_of_108_megapixels_is_within_the_default_limit():
    data = saved(Image.new("L", (12000, 9000), 99))
    assert (sp.Resize((75, 100))(data) == 99).all()


def test_new_arguments_leave_the_text_in_checkpoints_and_writes_as_it_was():
    assert repr(sp.Resize(8, max_pixels=10**9, exif_transpose=False)) == "Resize(8)"
    assert repr(sp.Jpeg()) == "Jpeg(quality=90, max_side=None, exif_transpose=False)"


def exif(orientation):
    """With a resolution as text, which Pillow cannot write back."""
    tags = struct.pack("<HHII", 274, 3, 1, orientation) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)


def chunk(name, body, crc=None):
    crc = zlib.crc32(name + body) if crc is None else crc
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", crc)


@pytest.mark.parametrize("at", [33, -12], ids=["before", "after"])
@pytest.mark.parametrize(
    "odd",
    [
        chunk(b"iCCP", b"large\0\0" + zlib.compress(bytes(2 << 20))),
        chunk(b"zTXt", b"large\0\0" + zlib.compress(bytes(2 << 20))),
        chunk(b"tEXt", b"a\0b", crc=0),
        chunk(b"tEXt", b"transparency\0b"),
        chunk(b"pHYs", b"x"),
        chunk(b"gAMA", b""),
    ],
    ids=range(6),
)
def test_no_metadata_rejects_a_png(odd, at):
    data = saved(PHOTO[..., 0], "PNG", exif=exif(6))
    assert np.array_equal(FULL.decode(data[:at] + odd + data[at:]), np.rot90(opened(data), -1))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_damaged_exif_rejects_no_image(format):
    if format == "AVIF" and "avif" not in features.get_supported_modules():
        pytest.skip("this Pillow lacks AVIF")
    tags = Image.Exif()
    tags[270] = "a description"
    data = saved(PHOTO, format, exif=tags)
    damaged = data.replace(b"MM\0*", b"XX\0*")
    assert damaged != data and np.array_equal(FULL.decode(damaged), opened(data))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_jpeg_keeps_metadata_on_request_and_turns_only_once(format):
    profile = bytes(range(256)) * 1000
    data = saved(PHOTO, format, exif=exif(6), icc_profile=profile)
    for source in [data, Image.open(io.BytesIO(data))]:
        for turn in [False, True]:
            stored = sp.Jpeg(98, exif_transpose=turn, keep_metadata=True)(source)
            info = Image.open(io.BytesIO(stored)).info
            assert (info["exif"], info["icc_profile"]) == (exif(1 if turn else 6), profile)
            assert psnr(FULL.decode(stored), np.rot90(opened(data), -1)) > 30


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_jpeg_keeps_only_the_orientation_and_the_colour_profile(format):
    tags = Image.Exif()
    tags.update({274: 6, 271: "secret maker", 0x8825: {1: "N", 2: (48.0, 51.0, 29.0)}})
    data = saved(PHOTO, format, exif=tags, icc_profile=bytes(99), xmp=b"secret", comment="secret")
    stored = Image.open(io.BytesIO(jpeg := sp.Jpeg()(data)))
    assert dict(stored.getexif()) == {274: 6} and stored.info["icc_profile"] == bytes(99)
    assert b"secret" in data and b"secret" not in jpeg


def test_jpeg_keeps_text_and_xmp():
    xmp, texts = b'<x tiff:Orientation="8"/>', PngImagePlugin.PngInfo()
    texts.add_text("Author", "Ada")
    stored = Image.open(io.BytesIO(sp.Jpeg(keep_metadata=True)(saved(PHOTO, "PNG", pnginfo=texts))))
    assert stored.info["comment"] == b"Author: Ada"
    for turn in [False, True]:
        data = sp.Jpeg(exif_transpose=turn, keep_metadata=True)(
            saved(PHOTO, xmp=xmp, comment="hello")
        )
        stored = Image.open(io.BytesIO(data))
        assert stored.info["comment"] == b"hello" and b"tiff:Orientation" in stored.info["xmp"]
        assert ImageOps.exif_transpose(stored).size == (64, 96)


def test_exif_too_large_for_a_jpeg_is_refused_only_if_it_is_wanted():
    data = saved(PHOTO, "PNG", exif=exif(6) + bytes(70_000))
    assert FULL(sp.Jpeg()(data)).shape == (3, 96, 64)
    with pytest.raises(sp.DataError, match="EXIF data does not fit"):
        sp.Jpeg(keep_metadata=True)(data)


@pytest.mark.parametrize("name", ["tga", "pcx", "sgi", "dds", "dib"])
def test_rarer_formats_are_decoded_by_their_extension(name):
    sample = sp.from_iterable([{name: saved(PHOTO, name)}]).decode().peek()
    assert np.array_equal(sample[name].permute(1, 2, 0), PHOTO)
