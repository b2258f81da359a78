import dataclasses
import io
import pickle
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support.photos import cropped_by_pillow, opened, photo, psnr, saved

from shardpipes import (
    CenterCrop,
    DataError,
    FullImage,
    Jpeg,
    RandomResizedCrop,
    Resize,
    UsageError,
    from_iterable,
)

PHOTO = photo(150, 203)
IMAGE = Image.fromarray(PHOTO)
FILES = {
    "4:2:0": saved(PHOTO, quality=90),
    "4:2:2": saved(PHOTO, quality=90, subsampling=1),
    "4:4:4": saved(PHOTO, quality=96, subsampling=0),
    "quality 100": saved(PHOTO, quality=100, subsampling=0),
    "rgb jpeg": saved(PHOTO, quality=90, keep_rgb=True),
    "16-bit tables": saved(PHOTO, qtables=[[4] * 63 + [300]] * 2),
    "progressive": saved(PHOTO, quality=90, progressive=True),
    "restart rows": saved(PHOTO, quality=90, restart_marker_rows=1),
    "uneven restarts": saved(PHOTO, quality=90, restart_marker_blocks=5),
    "trailing bytes": saved(PHOTO, quality=90) + b"\0" * 9,
    "stray bytes": saved(PHOTO, quality=90).replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    "grey": saved(IMAGE.convert("L"), quality=90),
    "cmyk": saved(IMAGE.convert("CMYK"), quality=90),
    "stored": Jpeg()(PHOTO),
    "png": saved(PHOTO, "PNG"),
    "alpha": saved(np.dstack([PHOTO, PHOTO[..., 0]]), "PNG"),
    "palette": saved(IMAGE.quantize(50), "PNG", transparency=3),
    "one bit": saved(IMAGE.convert("1"), "PNG"),
    "webp": saved(PHOTO, "WEBP"),
    "gif": saved(PHOTO, "GIF"),
    "bmp": saved(PHOTO, "BMP"),
    "tiff": saved(PHOTO, "TIFF"),
}
DECODERS = [FullImage(), RandomResizedCrop(96, flip=True), Resize(90), CenterCrop(64, resize=80)]


@pytest.mark.parametrize("name", FILES)
def test_full_images_equal_pillows(name):
    pixels = FullImage().decode(FILES[name])
    assert np.array_equal(pixels, opened(FILES[name]))
    assert pixels.flags.writeable and pixels.flags.c_contiguous


@pytest.mark.parametrize("name", FILES)
def test_crops_keep_the_quality_floor(name):
    crop, data = RandomResizedCrop((96, 104), flip=True), FILES[name]
    scores = [psnr(crop.decode(data, k), cropped_by_pillow(crop, data, k)) for k in range(20)]
    assert np.median(scores) >= 38 and min(scores) >= 33


@pytest.mark.parametrize("size", [24, 64, 150, 330])
@pytest.mark.parametrize("encode", [Jpeg(), saved], ids=["stored", "untouched"])
def test_large_reductions_and_large_outputs_keep_the_quality_floor(size, encode):
    crop, data = RandomResizedCrop(size), encode(photo(701, 933))
    scores = [psnr(crop.decode(data, k), cropped_by_pillow(crop, data, k)) for k in range(10)]
    assert np.median(scores) >= 38 and min(scores) >= 33
    whole = np.asarray(opened(data).resize((size, size), Image.Resampling.BILINEAR))
    assert psnr(Resize((size, size)).decode(data), whole) >= 38


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 1), (2, 3), (17, 15), (9, 2000)])
def test_tiny_and_thin_images(shape):
    flat = np.full((*shape, 3), (200, 90, 30), np.uint8)
    for data in [saved(flat, quality=95), Jpeg(95)(flat), saved(flat, "PNG")]:
        for decoder in [RandomResizedCrop(32, flip=True), Resize((5, 7)), CenterCrop(4, resize=4)]:
            for key in range(4):
                assert np.abs(decoder.decode(data, key) - flat[0, 0].astype(int)).max() <= 4


@pytest.mark.parametrize("decoder", DECODERS, ids=repr)
def test_every_kind_of_source_gives_the_same_pixels(decoder):
    png = FILES["png"]
    expected = decoder.decode(png, 5)
    for source in [
        bytearray(png),
        memoryview(png),
        np.frombuffer(png, np.uint8),
        torch.frombuffer(bytearray(png), dtype=torch.uint8),
        IMAGE,
        PHOTO,
        np.asfortranarray(PHOTO),
        PHOTO[::-1].copy()[::-1],
        np.dstack([PHOTO, np.full_like(PHOTO[..., 0], 255)]),
        torch.from_numpy(PHOTO).permute(2, 0, 1).contiguous(),
    ]:
        result = decoder.decode(source, np.uint64(5))
        is_array = isinstance(source, np.ndarray) and source.ndim == 3  # it may take a short cut
        assert np.array_equal(result, expected) or (is_array and psnr(result, expected) > 48)
        assert not np.shares_memory(result, PHOTO)
    grey = PHOTO[..., 0]
    assert np.array_equal(decoder.decode(grey, 5), decoder.decode(Image.fromarray(grey), 5))
    assert torch.equal(decoder(png, 5), torch.from_numpy(expected).permute(2, 0, 1))


@pytest.mark.parametrize("decoder", DECODERS, ids=repr)
@pytest.mark.parametrize("name", ["stored", "4:4:4", "png"])
def test_out_is_filled_and_its_neighbours_are_left_alone(decoder, name):
    for key in range(4):
        expected = decoder.decode(FILES[name], key)
        batch = np.full((3, *expected.shape), 7, np.uint8)
        decoder.prepare(np.frombuffer(FILES[name], np.uint8), key)(batch[1])
        assert np.array_equal(batch[1], expected) and (batch[::2] == 7).all()
    with pytest.raises(UsageError, match="contiguous"):
        decoder.decode(FILES[name], 0, batch[1, :, ::-1])


def test_threads_and_prepared_jobs_do_not_disturb_each_other():
    crop = RandomResizedCrop(64, flip=True)
    work = [(FILES[name], key) for key in range(60) for name in ["stored", "4:4:4"]]
    expected = [crop.decode(*arguments) for arguments in work]
    jobs = [crop.prepare(*arguments) for arguments in work]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(lambda job: job(None), jobs)), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_decoding_starts_no_threads():
    script = """
import os, sys, numpy as np, shardpipes as sp
assert "cv2" not in sys.modules
import cv2
before = len(os.listdir("/proc/self/task")), cv2.getNumThreads()
pixels = np.zeros((900, 1100, 3), np.uint8)
for source in [pixels, pixels[:400, :500]]:
    jpeg = sp.Jpeg(max_side=1000)(source)
    for size in [224, 313, 314, 1024]:
        for key in range(4):
            sp.RandomResizedCrop(size, flip=True).decode(jpeg, key)
    sp.CenterCrop(224, resize=256).decode(source)
assert (len(os.listdir("/proc/self/task")), cv2.getNumThreads()) == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("shape", [(375, 500), (100, 900), (3000, 2000)])
def test_boxes_follow_torchvisions_distribution(shape):
    transforms = pytest.importorskip("torchvision.transforms")
    torch.manual_seed(0)
    crop, image = RandomResizedCrop(224, flip=True), torch.empty(1).expand(3, *shape)
    draw = transforms.RandomResizedCrop.get_params
    theirs = np.array([draw(image, crop.scale, crop.ratio) for _ in range(2000)])
    ours = np.array([crop.box(*shape, key) for key in range(2000)])
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= shape).all()
    for a, b in zip(np.sort(ours.T), np.sort(theirs.T), strict=True):
        gap = np.abs(np.searchsorted(a, b) - np.searchsorted(b, b)).max() / 2000
        assert gap < 0.062  # Kolmogorov-Smirnov at p = 0.001
    assert 930 < sum(map(crop.flips, range(2000))) < 1070


def test_boxes_and_flips_never_change():
    crop = RandomResizedCrop(224, flip=True)
    assert [crop.box(375, 500, key) for key in [0, 2**64 - 1]] == [
        (19, 3, 350, 364),
        (73, 222, 218, 268),
    ]
    assert [key for key in range(12) if crop.flips(key)] == [0, 3, 5, 7, 8, 10]
    assert not any(map(RandomResizedCrop(224).flips, range(50)))


@pytest.mark.parametrize("size", [64, (51, 90), (161, 100), 230])
@pytest.mark.parametrize("resize", [None, 77, (60, 121)])
def test_center_crop_equals_torchvisions(size, resize):
    functional = pytest.importorskip("torchvision.transforms.functional")
    image = opened(FILES["4:2:0"])
    expected = functional.center_crop(functional.resize(image, resize) if resize else image, size)
    decoder = CenterCrop(size, resize=resize)
    ours = decoder.decode(FILES["4:2:0"], 0, np.full((*decoder.shape, 3), 9, np.uint8))
    assert np.abs(ours.astype(int) - np.asarray(expected)).max() <= (2 if resize else 0)


def test_resize_by_an_int_keeps_the_proportions():
    assert Resize(60).shape is None and Resize((60, 70)).shape == (60, 70)
    assert Resize(60).decode(FILES["stored"]).shape == (60, 81, 3)
    assert Resize([60]).decode(PHOTO.transpose(1, 0, 2)).shape == (81, 60, 3)
    with pytest.raises(DataError, match="178,956,970"):
        Resize(224).decode(saved(np.zeros((1, 5000), np.uint8)))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_come_upright_unless_asked_not_to(orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(PHOTO, format, exif=exif, quality=90)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    for decoder in DECODERS:
        stored = dataclasses.replace(decoder, exif_transpose=False)
        for source in [data, Image.open(io.BytesIO(data)), Jpeg(98)(data)]:
            assert psnr(decoder.decode(source, 3), decoder.decode(upright, 3)) > 33
        assert psnr(stored.decode(data, 3), decoder.decode(opened(data), 3)) > 33
    assert Jpeg(exif_transpose=True)(data) == Jpeg()(upright)


def test_transparency_is_blended_over_white():
    drawing = np.array([[[0, 0, 0, 0], [0, 0, 0, 255], [200, 0, 100, 128]]], np.uint8)
    expected = [[[255, 255, 255], [0, 0, 0], [227, 127, 177]]]
    files = [saved(drawing, "PNG"), saved(drawing, "WEBP", lossless=True), saved(drawing, "TIFF")]
    for source in [drawing, Image.fromarray(drawing), *files]:
        assert FullImage().decode(source).tolist() == expected
    assert FullImage(mode="L").decode(drawing[..., 2:]).ravel().tolist() == [255, 0, 177]
    assert np.array_equal(FullImage(mode="RGBA").decode(files[0]), drawing)
    assert FullImage()(Jpeg()(np.zeros((8, 8, 4), np.uint8))).min() == 255


def test_an_empty_list_of_images_gives_an_empty_result():
    samples = from_iterable([{"images": [FILES["stored"]] * n} for n in (2, 0)])
    batch = samples.decode({"images": Resize((4, 6))}).batch(2).peek()
    assert [each.shape for each in batch["images"]] == [(2, 3, 4, 6), (0, 3, 4, 6)]
    assert FullImage()([]).shape == (0, 3, 0, 0)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("name", sorted(set(FILES) - {"trailing bytes"}))
def test_files_cut_short_fail_wherever_the_crop_lies(name):
    for length in [0, 1, 30, len(FILES[name]) // 2, len(FILES[name]) * 9 // 10]:
        for decoder in [*DECODERS, RandomResizedCrop(32, scale=(0.02, 0.05))]:
            for key in range(3):
                job = decoder.prepare(FILES[name][:length], key)
                with pytest.raises(DataError):
                    job(None)


@pytest.mark.parametrize("name", ["4:2:0", "stored", "restart rows", "cmyk", "progressive"])
def test_a_hole_in_the_scan_is_an_error(name):
    data = FILES[name][: len(FILES[name]) // 3] + b"\xff\xd9"
    for decoder in [FullImage(), Resize((100, 120)), Jpeg()]:
        with pytest.raises(DataError, match="damaged"):
            decoder(data)


def test_images_past_the_pixel_limit_are_refused_before_decoding():
    jpeg, png = bytearray(FILES["4:2:0"]), bytearray(FILES["png"])
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 15000, 15000)
    struct.pack_into(">II", png, 16, 15000, 15000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    for data in [jpeg, png]:
        for decoder in [*DECODERS, Jpeg()]:
            with pytest.raises(DataError, match="15000 x 15000"):
                decoder(data)


@pytest.mark.parametrize(
    "source",
    [
        None,
        "a.jpg",
        b"%!PS-Adobe-3.0",
        PHOTO / 255,
        PHOTO[:0],
        PHOTO[None, None],
        torch.zeros(3, 4, 4),
    ],
    ids=lambda source: type(source).__name__,
)
def test_other_values_are_data_errors(source):
    for decoder in [*DECODERS, Jpeg()]:
        with pytest.raises(DataError):
            decoder(source)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Resize(0),
        lambda: Resize(2.5),
        lambda: Resize((1, 2, 3)),
        lambda: Resize(100_000),
        lambda: CenterCrop(8, resize="big"),
        lambda: RandomResizedCrop(8, scale=(1, 0.5)),
        lambda: RandomResizedCrop(8, scale=0.5),
        lambda: RandomResizedCrop(8, ratio=(0, 1)),
        lambda: RandomResizedCrop(8, ratio=(1, float("nan"))),
        lambda: RandomResizedCrop(8, flip=0.5),
        lambda: FullImage(exif_transpose="yes"),
        lambda: Jpeg(quality=101),
        lambda: Jpeg(quality=0.9),
        lambda: Jpeg(max_side=0),
    ],
)
def test_wrong_arguments_raise_at_once(build):
    with pytest.raises(UsageError):
        build()


def test_decoders_are_frozen_values_with_a_short_repr():
    crop = RandomResizedCrop([np.int64(8), 9], scale=[0.5, 1], flip=True, exif_transpose=True)
    assert repr(crop) == (
        "RandomResizedCrop((8, 9), scale=(0.5, 1.0), flip=True, exif_transpose=True)"
    )
    assert repr(DECODERS[0]) == "FullImage()" and repr(DECODERS[3]) == "CenterCrop(64, resize=80)"
    assert {pickle.loads(pickle.dumps(crop))} == {crop}
    with pytest.raises(dataclasses.FrozenInstanceError):
        crop.size = 3
