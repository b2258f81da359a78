"""The files in peer_files, and the values that their own libraries read from them."""

import hashlib
import json
import lzma
from pathlib import Path

import numpy as np

FILES = Path(__file__).parents[1] / "peer_files"


def answers(name):
    return json.loads((FILES / name / "expected.json").read_text())["samples"]


def stored_array(name, answer):
    with np.load(FILES / name / "expected.npz") as arrays:
        return arrays[answer["npz"]]


def unpack_beton(name, folder):
    path = folder / f"{name}.beton"
    path.write_bytes(lzma.decompress((FILES / name / "data.beton.xz").read_bytes()))
    return path


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def check(value, answer):
    """Assert that `value` is what a tagged answer describes."""
    if answer["type"] == "bytes":
        assert type(value) is bytes and sha256(value) == answer["sha256"]
    elif answer["type"] in ("array", "image"):
        assert (value.dtype.name, list(value.shape)) == (answer["dtype"], answer["shape"])
        assert sha256(value.tobytes()) == answer["sha256"]
    else:
        assert value == answer["value"] and type(value) is type(answer["value"])
