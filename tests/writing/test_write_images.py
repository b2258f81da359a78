"""What write_paged stores for PIL images."""

import io
import json
import multiprocessing
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.paged import read
from support.sealed import seal

import shardpipes as sp

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 48, 3), np.uint8)


def file_of(format="JPEG", mode="RGB", **options):
    Image.fromarray(PIXELS).convert(mode).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def turned():
    exif = Image.Exif()
    exif.update({274: 6, 271: "secret maker", 0x8825: {1: "N", 2: (48.0, 51.0, 29.0)}})
    return exif


def stored(image, folder):
    sp.write_paged([{"image": image}], folder, overwrite=True)
    return read(folder)[0]["image"]


@pytest.mark.parametrize("route", ["list", "stream", "fork", "spawn", "map"])
def test_untouched_images_keep_their_files(tmp_path, monkeypatch, route):
    files = [file_of(exif=turned()), file_of(exif=b"Exif\0\0junk"), file_of(mode="CMYK")]
    files += [file_of(format) for format in ("PNG", "WEBP", "GIF", "BMP", "TIFF")]
    opened = []
    for number, data in enumerate(files):
        (path := tmp_path / str(number)).write_bytes(data)
        opened += [Image.open(io.BytesIO(data)), Image.open(path), Image.open(path)]
        opened[-1].load()
    samples = [{"image": image} for image in opened]
    if route == "spawn":
        monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: route)
    source = {"stream": iter(samples), "map": sp.from_iterable(samples).filter(len).map(dict)}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the field|map")
        sp.write_paged(source.get(route, samples), tmp_path / "out", workers=int(route != "list"))
    assert [s["image"] for s in read(tmp_path / "out")] == [d for d in files for _ in range(3)]


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image.putpixel((0, 0), (1, 2, 3)),
        lambda image: ImageDraw.Draw(image).line((0, 0, 9, 9), "red"),
        lambda image: image.load().__setitem__((3, 3), (0, 0, 0)),
        lambda image: image.thumbnail((12, 12)),
        lambda image: image.draft("L", (48, 24)),
        lambda image: image.putalpha(7),
        lambda image: image.getexif().__setitem__(274, 3),
        lambda image: image.info.pop("comment"),
        lambda image: (image.load(), Image.new("RGB", (48, 24)).save(image.filename)),
    ],
)
def test_an_image_changed_in_place_is_never_stored_as_its_file(tmp_path, change):
    (path := tmp_path / "a.jpg").write_bytes(file_of(comment="old"))
    change(image := Image.open(path))
    with pytest.warns(UserWarning, match="'image' holds PIL photos") as warned:
        back = Image.open(io.BytesIO(stored(image, tmp_path / "out")))
    assert (back.format, back.mode, back.tobytes()) == ("PNG", image.mode, image.tobytes())
    assert back.getexif().get(274) == image.getexif().get(274) and len(warned) == 1


def test_a_later_frame_or_a_new_palette_is_not_the_file(tmp_path):
    first, second = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    first.save(tmp_path / "a.gif", save_all=True, append_images=[second])
    (later := Image.open(tmp_path / "a.gif")).seek(1)
    (painted := Image.open(tmp_path / "a.gif")).putpalette([0, 0, 255] * 256)
    for image in (later, painted):
        assert sp.FullImage()(stored(image, tmp_path / "out"))[:, 0, 0].tolist() == [0, 0, 255]


@pytest.mark.filterwarnings("ignore:the field")
@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize("profile", [bytes(range(200)), bytes(2 << 20)], ids=["small", "large"])
def test_encoding_keeps_only_the_orientation_and_the_profile(tmp_path, monkeypatch, mode, profile):
    data = file_of(mode=mode, exif=turned(), icc_profile=profile, comment="secret", xmp=b"secret")
    image, upright = Image.open(io.BytesIO(data)).copy(), sp.FullImage()
    data = stored(image, tmp_path)
    assert upright(data).equal(upright(image)) and upright(data).shape == (3, 48, 24)
    monkeypatch.setattr("PIL.PngImagePlugin.MAX_TEXT_CHUNK", 4 << 20)
    back = Image.open(io.BytesIO(data))
    assert back.info["icc_profile"] == profile and b"secret" not in data
    assert back.getexif()[274] == 6 and not back.getexif().get_ifd(0x8825)


@pytest.mark.filterwarnings("ignore:.*PIL photos")
def test_odd_metadata_is_dropped_and_what_describes_colours_is_kept(tmp_path):
    image, colours = Image.fromarray(PIXELS), {"gamma": 0.45455, "transparency": (1, 2, 3)}
    image.info = {"exif": b"Exif\0\0junk", "comment": b"\xff\0", "dpi": "high", **colours}
    assert Image.open(io.BytesIO(stored(image, tmp_path))).info == colours
    image.info = {"icc_profile": bytes(2 << 20)}
    assert Image.open(io.BytesIO(stored(image, tmp_path))).info["icc_profile"] == bytes(2 << 20)
    tiff = Image.open(io.BytesIO(file_of("TIFF", "CMYK", tiffinfo={700: b"secret"})))
    tiff.putpixel((0, 0), (1, 2, 3, 4))
    assert b"secret" not in stored(tiff, tmp_path)


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "int32", "float32"])
def test_deep_images_keep_their_values(tmp_path, dtype):
    values = np.linspace(0, 65535, 60).astype(dtype).reshape(6, 10)
    Image.fromarray(values).save(tmp_path / "a.tiff")
    sources = [Image.fromarray(values), Image.open(tmp_path / "a.tiff")]
    sources += [
        Image.open(tmp_path / "a.tiff").crop((0, 0, 10, 6)),
        values.astype(dtype.lstrip(">")),
    ]
    sp.write_paged({"image": sources}, tmp_path / "out", types={"image": "image"})
    for sample in read(tmp_path / "out"):
        assert np.array_equal(Image.open(io.BytesIO(sample["image"])), values)


def test_a_cut_file_is_refused(tmp_path):
    with pytest.raises(sp.DataError, match=r"sample 0.*truncated"):
        stored(Image.open(io.BytesIO(file_of()[:-300])), tmp_path)


def test_a_late_photo_is_reported_from_any_process(tmp_path):
    samples = [{"image": b"x"} for _ in range(200)]
    samples[102]["image"] = Image.open(io.BytesIO(file_of())).copy()
    with ThreadPoolExecutor(1) as executor:
        for options in ({"workers": 1}, {"executor": executor}):
            with pytest.warns(UserWarning, match="PIL photos"):
                sp.write_paged(samples, tmp_path, overwrite=True, **options)


def test_a_write_that_lost_orientations_cannot_go_on_but_is_salvaged(tmp_path):
    samples, begun = [{"image": file_of(quality=q)} for q in range(50, 60)], tmp_path / "begun"
    assert not sp.write_paged(samples, begun, shard_bytes=3000, part=(0, 2)).finished
    plan = json.loads((marker := begun / "paged-unfinished.json").read_bytes())
    del plan["checksum"], plan["metadata"]
    marker.write_bytes(seal("plan", plan))
    with pytest.raises(sp.UsageError, match="repair --salvage"):
        sp.write_paged(samples, begun, shard_bytes=3000)

    sp.writing.repair(begun, salvage=tmp_path / "saved")
    assert read(tmp_path / "saved") == [s for n, s in enumerate(samples) if n // 2 % 2 == 0]
    assert sp.write_paged(samples, begun, shard_bytes=3000, overwrite=True).samples == 10
