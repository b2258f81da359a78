import functools
import io
import struct
from pathlib import Path

import numpy as np
import pytest
import simplejpeg
import torch
from PIL import Image
from simplejpeg import decode_jpeg
from support.photos import opened, photo, psnr, saved

from shardpipes import DataError, FullImage, Jpeg, RandomResizedCrop, Resize

GOLDEN = Path(__file__).parents[1] / "golden" / "jpeg_v1.jpg"
PHOTO = photo(150, 215)


def crop_of(size, height, width):
    """A decoder that cuts this many pixels out of an image of this size, and does not resize."""
    share = height * width / (size[0] * size[1])
    return RandomResizedCrop((height, width), (share, share), (width / height, width / height))


@functools.cache
def key_for(size, box, slack=0):
    """A key for which the crop is `box`: (top, left, height, width)."""
    crop = crop_of(size, *box[2:])
    for key in range(1_000_000):
        top, left, *_ = crop.box(*size, key)
        if abs(top - box[0]) <= slack >= abs(left - box[1]):
            return key
    pytest.fail(f"no key gives {box}")


def cut(data, whole, box, slack=0):
    """The pixels of about this box: as we decode them, and as they are in `whole`."""
    size = whole.shape[:2]
    crop, key = crop_of(size, *box[2:]), key_for(size, box, slack)
    top, left, height, width = crop.box(*size, key)
    assert (height, width) == box[2:]
    return crop.decode(data, key), whole[top : top + height, left : left + width]


def index_as_documented(data):
    image = Image.open(io.BytesIO(data))
    parts = [body for name, body in image.applist if name == "APP9"]
    head = b"shardpipes\0\1" + struct.pack(">HH", image.height, image.width)
    assert parts and all(part.startswith(head) for part in parts)
    return np.frombuffer(b"".join(part[16:] for part in parts), ">u2").astype(int)


def with_a_false_marker(data):
    """Spoil the first piece, so that the others can be found only by the index."""
    at = len(data) - index_as_documented(data).sum()
    return data[:at] + b"\xff\xd3" + data[at + 2 :]


@pytest.fixture
def decoded(monkeypatch):
    """The size of each excerpt that libjpeg was given, or None for a plain decode."""
    sizes, decode = [], simplejpeg.decode_jpeg

    def watched(*arguments, **options):
        sizes.append((options["min_height"], options["min_width"]) if options else None)
        return decode(*arguments, **options)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", watched)
    return sizes


@pytest.mark.parametrize("shape", [(150, 215), (33, 47), (16, 16), (1, 1)])
def test_the_result_is_an_ordinary_jpeg_with_the_documented_index(shape):
    pixels = photo(*shape)
    data = Jpeg(85)(pixels)
    assert np.array_equal(opened(data), opened(saved(pixels, quality=85)))
    lengths = index_as_documented(data)
    ends = len(data) - lengths.sum() + lengths.cumsum()
    markers = [bytes([0xFF, 0xD0 + number % 8]) for number in range(len(ends) - 1)]
    assert [data[end - 2 : end] for end in ends] == [*markers, b"\xff\xd9"]


def test_the_golden_file_is_still_read_by_its_index(decoded):
    data = GOLDEN.read_bytes()
    for file in (data, with_a_false_marker(data)):
        assert psnr(*cut(file, np.asarray(opened(data)), (20, 35, 25, 20))) > 38
    assert decoded == [(31, 25)] * 2
    assert len(index_as_documented(data)) == 12


def test_equal_pixels_give_equal_bytes():
    sources = [PHOTO, Image.fromarray(PHOTO), saved(PHOTO, "PNG")]
    sources.append(torch.from_numpy(PHOTO).permute(2, 0, 1))
    assert len({Jpeg(max_side=100)(source) for source in sources}) == 1


def test_max_side_only_shrinks():
    small = opened(Jpeg(98, max_side=100)(PHOTO))
    expected = Image.fromarray(PHOTO).resize((100, 70), Image.Resampling.BILINEAR)
    assert psnr(np.asarray(small), np.asarray(expected)) > 35
    assert Jpeg(max_side=500)(PHOTO) == Jpeg()(PHOTO)
    strip = np.zeros((1, 7000), np.uint8)
    assert opened(Jpeg(max_side=50)(strip)).size == (50, 1)
    with pytest.raises(DataError, match="on a side"):
        Jpeg()(np.zeros((1, 70_000), np.uint8))


def test_noise_at_the_highest_quality_fits_the_index(decoded):
    data = Jpeg(100)(np.random.default_rng(0).integers(0, 2, (64, 64, 3), np.uint8) * 255)
    assert Resize((50, 50)).decode(data).shape == (50, 50, 3)
    assert np.array_equal(*cut(with_a_false_marker(data), decode_jpeg(data), (40, 40, 20, 20)))
    assert None not in decoded


@pytest.mark.parametrize(
    "data",
    [
        Jpeg()(PHOTO),
        Jpeg()(PHOTO[:, :200]),
        saved(PHOTO),
        saved(PHOTO, subsampling=0, optimize=True),
        saved(PHOTO, subsampling=1, restart_marker_blocks=7),
        saved(PHOTO, restart_marker_rows=1),
        saved(PHOTO, restart_marker_rows=2),
        saved(PHOTO[..., 0], restart_marker_blocks=3),
        saved(PHOTO, progressive=True, restart_marker_rows=1),
    ],
    ids=range(9),
)
def test_an_excerpt_has_exactly_the_pixels_of_a_full_decode(data, decoded):
    whole = decode_jpeg(data)
    height, width, _ = whole.shape
    corners = [(0, 0, 1, 1), (height - 1, width - 1, 1, 1), (0, 0, height, width)]
    crop = RandomResizedCrop(224, scale=(0.001, 1))
    boxes = [tuple(crop.box(height, width, key)) for key in range(60)]
    for box in corners + boxes:
        out, expected = cut(data, whole, box, slack=0 if box in corners else 5)
        # The outermost pixels may lack the neighbour from which their colour is interpolated.
        assert np.array_equal(out[1:-1, 1:-1], expected[1:-1, 1:-1])
        assert np.abs(out - expected.astype(int)).max() < 16
    assert len(decoded) == 63 and None not in decoded


@pytest.mark.parametrize("shape", [(384, 384), (333, 501), (600, 600), (900, 900)])
@pytest.mark.parametrize("options", [{}, {"mode": "L"}, {"interpolation": "bicubic"}])
def test_large_results_have_no_seams(shape, options):
    data = saved(photo(370, 400), quality=95)
    how = Image.Resampling[options.get("interpolation", "bilinear").upper()]
    expected = opened(data).convert(options.get("mode", "RGB")).resize(shape[::-1], how)
    errors = np.abs(Resize(shape, **options).decode(data) - np.atleast_3d(expected).astype(int))
    assert errors.mean(axis=(0, 2)).max() < 1.5 > errors.mean(axis=(1, 2)).max()


@pytest.mark.parametrize("side", range(1, 9))
def test_tiny_images_are_decoded_at_their_own_size(side):
    data = saved(np.random.default_rng(0).integers(0, 256, (side, side), np.uint8))
    assert psnr(Resize((side, side)).decode(data), FullImage().decode(data)) > 38


def test_an_end_marker_in_the_header_is_not_taken_for_the_unused_tail():
    data = saved(PHOTO)
    with pytest.raises(DataError):
        Resize((100, 120)).decode(data[:20] + b"\xff\xd0\0\4\xff\xd9" + data[20:])


def test_little_more_than_the_box_is_decoded(decoded):
    for data in [Jpeg()(PHOTO), saved(PHOTO, restart_marker_rows=1), saved(PHOTO)]:
        cut(data, PHOTO, (40, 70, 30, 50))
    assert decoded == [(40, 58), (40, 209), (70, 215)]
    share = 128 * 128 / (150 * 215)
    quarter = RandomResizedCrop(32, (share, share), (1, 1))
    quarter.decode(saved(PHOTO), key_for((150, 215), (0, 0, 128, 128)))
    assert decoded[3:] == [(32, 54)]


def test_sound_jpegs_never_fall_back_to_the_plain_route(decoded):
    files = [Jpeg()(PHOTO), saved(PHOTO), saved(PHOTO, progressive=True), saved(PHOTO[..., 0])]
    for data in files:
        for key in range(40):
            RandomResizedCrop(20 + 3 * key).decode(data, key)
    assert len(decoded) == 160 and None not in decoded


def test_an_index_may_span_several_segments(decoded):
    pixels = np.zeros((2900, 2890), np.uint8)
    pixels[-150:, -215:] = PHOTO[..., 0]
    data = Jpeg()(pixels)
    assert len(index_as_documented(data)) == 182 * 181 > 32_000
    whole = decode_jpeg(data, fastupsample=True)
    for box in [(2500, 2400, 400, 490), (1600, 1500, 1300, 1390)]:
        assert np.array_equal(*cut(with_a_false_marker(data), whole, box, slack=15))
    assert len(decoded) == 2 and None not in decoded


@pytest.mark.parametrize("axis", [0, 1])
def test_stripes_too_fine_for_the_output_do_not_alias(axis):
    stripes = 128 + 100 * np.cos(2 * np.pi * 0.42 * np.indices((192, 192))[axis])
    shape = (104, 192) if axis == 0 else (192, 104)
    assert Resize(shape).decode(Jpeg()(stripes.astype(np.uint8))).std() < 25
    assert Resize(shape[::-1]).decode(Jpeg()(stripes.astype(np.uint8))).std() > 65


@pytest.mark.parametrize("offset", [0, 11, 13, 16, 17, 60], ids="at {}".format)
def test_a_damaged_or_newer_index_is_ignored(offset):
    data = Jpeg()(PHOTO)
    damaged = bytearray(data)
    damaged[data.index(b"shardpipes") + offset] ^= 2
    for key in range(10):
        crop = RandomResizedCrop(100)
        assert np.array_equal(crop.decode(damaged, key), crop.decode(data, key))


def test_an_index_with_the_right_total_but_wrong_lengths_does_not_change_the_picture():
    data = Jpeg()(PHOTO)
    at, lengths = data.index(b"shardpipes") + 16, index_as_documented(data)
    wrong = data[:at] + lengths[::-1].astype(">u2").tobytes() + data[at + 2 * len(lengths) :]
    for key in range(20):
        crop = RandomResizedCrop(150)
        assert psnr(crop.decode(wrong, key), crop.decode(data, key)) > 38


def test_an_index_copied_to_another_encoding_is_ignored():
    data = Jpeg()(PHOTO)
    segment = data[20 : data.index(b"\xff\xdb")]
    for options in [{}, {"restart_marker_blocks": 2}, {"progressive": True}]:
        other = saved(PHOTO[::-1], **options)
        for decoder in [RandomResizedCrop(100), FullImage()]:
            assert torch.equal(decoder(other[:20] + segment + other[20:], 0), decoder(other, 0))
