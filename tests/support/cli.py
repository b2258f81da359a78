"""Running the command line in this process, and small inputs for it."""

import contextlib
import io
import shlex
from collections import namedtuple
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
from PIL import Image

import shardpipes as sp

(_script,) = entry_points(group="console_scripts", name="shardpipes")
main = _script.load()
Result = namedtuple("Result", "code out err")


def run(command, code=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        result = Result(main(shlex.split(command)), out.getvalue(), err.getvalue())
    assert code in (None, result.code), result
    assert "Traceback" not in result.err
    return result


def photos(root="photos", classes=("cat", "dog", "eel"), each=4):
    """Class folders of noisy 64 x 48 pictures. Each class is bright in one channel."""
    rng, paths = np.random.default_rng(0), []
    for label, name in enumerate(classes):
        Path(root, name).mkdir(parents=True, exist_ok=True)
        for number in range(each):
            pixels = rng.integers(0, 100, (48, 64, 3), np.uint8)
            pixels[..., label % 3] += 150
            paths.append(Path(root, name, f"{number}.jpg"))
            Image.fromarray(pixels).save(paths[-1], quality=95)
    return paths


def column(source, field):
    return [sample[field] for sample in sp.open_dataset(source)]


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
