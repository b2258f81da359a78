"""`show()`."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

import shardpipes as sp

GREY = np.full((32, 32, 3), 100, np.uint8)


def png(array):
    Image.fromarray(array).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def tile(pipe):
    """The pixels of the first picture."""
    return np.asarray(Image.open(io.BytesIO(pipe.show(1, size=32)._repr_png_())))[8:40, 8:40]


PICTURES = {
    "file": lambda: {"jpg": png(GREY)},
    "pil": lambda: (Image.fromarray(GREY), 3),
    "array": lambda: {"image": GREY},
    "tensor": lambda: {"photo": torch.from_numpy(GREY).permute(2, 0, 1)},
    "grey": lambda: {"image": GREY[..., 0]},
    "clip": lambda: {"video": torch.from_numpy(GREY).permute(2, 0, 1).expand(2, -1, -1, -1)},
    "views": lambda: {"image": {"global": GREY, "local": GREY[:16, :16]}},
}


@pytest.mark.parametrize("kind", PICTURES)
def test_pictures_are_found_in_samples_and_batches(kind):
    pipe = sp.from_iterable([PICTURES[kind]()] * 3)
    assert np.array_equal(tile(pipe), GREY) and np.array_equal(tile(pipe.batch(2)), GREY)


def test_normalized_pictures_are_stretched():
    image = torch.linspace(-2, 2, 32).expand(3, 32, 32)
    assert tile(sp.from_iterable([{"x": image}]))[0, [0, -1], 0].tolist() == [0, 255]


@pytest.mark.parametrize("decoded", [False, True])
def test_masks_boxes_and_keypoints_are_drawn_where_they_are(decoded):
    mask = np.zeros((32, 32), np.uint8)
    mask[:8, :8] = 2
    sample = {
        "image": png(GREY),
        "mask": png(mask),
        "boxes": [[16, 16, 30, 30]],
        "points": [[4, 24]],
    }
    pipe = sp.from_iterable([sample])
    if decoded:
        targets = {"mask": sp.Mask(), "boxes": sp.Boxes(), "points": sp.Keypoints()}
        pipe = pipe.decode({"image": sp.Resize(32), **targets}).batch(1)
    changed = (tile(pipe) != GREY).any(2)
    assert changed[:8, :8].all() and changed[16, 16:30].all() and changed[24, 4]
    assert not changed[20:26, 20:26].any() and not changed[:12, 12:].any()


def test_a_table_keeps_text_as_text_and_counts_as_no_iteration():
    class Named(list):
        classes = ("cat", "dog")

    rows = Named({"text": "<script>\x1b[2J", "label": 1, "ids": np.arange(n)} for n in range(20))
    pipe = sp.from_iterable(rows).shuffle(20).batch(4, lists=["ids"])
    first, shown = pipe.peek(), pipe.show(6)
    assert len(shown.rows) == 6 and shown.rows[0]["label"] == "1 (dog)" and not shown._repr_png_()
    assert "<script>" not in shown._repr_html_() and "\x1b" not in repr(shown)
    assert list(map(len, next(iter(pipe))["ids"])) == list(map(len, first["ids"]))


def test_any_pipe_can_be_shown():
    documents = sp.from_iterable([{"input_ids": [1, 2, 3]}, {"input_ids": [4]}])
    for pipe in (documents.pack(4).batch(1), documents.batch(2, collate=sp.Jagged())):
        assert "[1, 2, 3, 4]" in repr(pipe.show())
    assert len(sp.from_iterable(range(3)).filter(bool).repeat().show().rows) == 8
    assert sp.from_iterable([{"image": png(GREY)[:40]}]).show().image
