"""A script for LeRobot's own Python: write a dataset with it, and save what it reads from that.

The first argument is the folder, and the second a JSON list of keywords for `LeRobotDataset`.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

NAME, FPS, LENGTHS = "test/robot", 30, [7, 3, 12, 5, 9]
IS_OLD = CODEBASE_VERSION == "v2.1"
AXES = ["height", "width", "channels"]
FEATURES = {
    "observation.images.front": {"dtype": "video", "shape": (96, 128, 3), "names": AXES},
    "observation.images.wrist": {"dtype": "video", "shape": (64, 64, 3), "names": AXES},
    "observation.images.still": {"dtype": "image", "shape": (24, 32, 3), "names": AXES},
    "observation.state": {"dtype": "float32", "shape": (6,), "names": None},
    "observation.pose": {"dtype": "float64", "shape": (4, 4), "names": None},
    "observation.ticks": {"dtype": "int32", "shape": (2,), "names": None},
    "action": {"dtype": "float32", "shape": (7,), "names": None},
    "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
    "next.done": {"dtype": "bool", "shape": (1,), "names": None},
    "note": {"dtype": "string", "shape": (1,), "names": None},
}


def value_of(feature, rng):
    kind, shape = feature["dtype"], feature["shape"]
    if kind in ("video", "image"):
        blocks = rng.integers(0, 256, (shape[0] // 8, shape[1] // 8, 3), np.uint8)
        return blocks.repeat(8, 0).repeat(8, 1)
    if kind == "string":
        return f"note {rng.integers(100)}"
    return rng.random(shape) < 0.5 if kind == "bool" else rng.normal(0, 50, shape).astype(kind)


def write(root):
    # Small limits spread version 3 over several files, each with several episodes.
    sizes = {} if IS_OLD else {"video_files_size_in_mb": 0.04, "data_files_size_in_mb": 0.015}
    dataset = LeRobotDataset.create(NAME, FPS, FEATURES, root, **sizes)
    rng = np.random.default_rng(0)
    for episode, length in enumerate(LENGTHS):
        for step in range(length):
            frame = {name: value_of(feature, rng) for name, feature in FEATURES.items()}
            task = ["Pour the tea", "Stack 3 cups", "Öffne die Tür"][(episode + step // 8) % 3]
            dataset.add_frame(frame, task) if IS_OLD else dataset.add_frame({**frame, "task": task})
        dataset.save_episode()
    if not IS_OLD:
        dataset.finalize()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if not (folder / "dataset").exists():
        write(folder / "dataset")
    answers = []
    for options in json.loads(sys.argv[2]):
        dataset = LeRobotDataset(NAME, folder / "dataset", **options)
        answers.append(torch.utils.data.default_collate([dataset[i] for i in range(len(dataset))]))
    torch.save(answers, folder / "answers.pt")
