"""LeRobot writes a dataset, and reads it. We must give the same, bit for bit.

`nox -s lerobot` sets LEROBOT_PYTHON, which has a release that writes version 3, and LEROBOT_V2,
a folder of packages that take the place of its own and write version 2.1.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from support.recipes import joined

from shardpipes.recipes import lerobot

pytestmark = pytest.mark.lerobot

SCRIPT = Path(__file__).parents[1] / "support/lerobot_itself.py"
OFFSETS = {
    "observation.images.front": [-2, -1, 0],
    "observation.images.wrist": [1],
    "observation.images.still": [-1, 3],
    "observation.state": [0],
    "observation.pose": [-4, 0],
    "action": range(-1, 15),
    "next.done": [0, 1],
}
DELTAS = {name: [n / 30 for n in offsets] for name, offsets in OFFSETS.items()}
CASES = [
    {},
    {"delta_timestamps": DELTAS},
    {"episodes": [1, 3, 4]},
    # With windows, the old release takes the ends of the wrong episode unless they count from 0.
    {"episodes": [0, 1, 2], "delta_timestamps": DELTAS},
]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_the_values_are_those_of_lerobot(version, tmp_path):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "home")}
    cases = list(CASES)
    if version == "v2.1":
        env["PYTHONPATH"] = env["LEROBOT_V2"]
    else:
        cases += [{"episodes": [4, 1, 3], "delta_timestamps": DELTAS}]
        cases += [{"delta_timestamps": DELTAS, "video_backend": "pyav"}]
    asked = json.dumps([{"video_backend": "torchcodec", **case} for case in cases])
    subprocess.run([env["LEROBOT_PYTHON"], SCRIPT, tmp_path, asked], env=env, check=True)
    root = tmp_path / "dataset"
    assert json.loads((root / "meta/info.json").read_text())["codebase_version"] == version

    for case, theirs in zip(cases, torch.load(tmp_path / "answers.pt"), strict=True):
        options = {name: value for name, value in case.items() if name != "video_backend"}
        ours = joined(lerobot.val(root, 5, **options))
        assert ours.pop("valid").all() and ours.keys() == theirs.keys()
        for name, value in ours.items():
            if isinstance(value, list):
                assert value == theirs[name], name
            else:
                value = value / 255 if "images" in name and "is_pad" not in name else value
                assert value.dtype == theirs[name].dtype and value.equal(theirs[name]), (name, case)
