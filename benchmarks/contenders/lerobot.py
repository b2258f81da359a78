"""LeRobot, set up as its own training script sets it up. It runs in an environment of its own."""

from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from .. import robot
from ..workloads import CROP, Epochs, Workload

_NAME = "benchmark/robot"


def write(workload: Workload, folder: Path) -> None:
    """With its default encoding: AV1, and a keyframe every second frame."""
    camera = {"dtype": "video", "shape": (*robot.SIZE, 3), "names": ["height", "width", "channels"]}
    joints = {"dtype": "float32", "shape": (robot.JOINTS,), "names": None}
    features = {name: dict(camera) for name in robot.CAMERAS}
    features |= {"observation.state": joints, "action": joints}
    folder.rmdir()
    dataset = LeRobotDataset.create(
        _NAME, robot.FPS, features, folder, streaming_encoding=True, encoder_drop_on_full=False
    )
    for index in range(workload.count):
        pictures = dict(zip(robot.CAMERAS, robot.pictures(workload.photos, index), strict=True))
        pose = np.full(robot.JOINTS, index, np.float32)
        dataset.add_frame({**pictures, "observation.state": pose, "action": pose, "task": "Sort"})
        if (index + 1) % robot.EPISODE == 0 or index + 1 == workload.count:
            dataset.save_episode()
    dataset.finalize()


def load(workload: Workload, folder: Path, *, workers: int, backend: str) -> Epochs:
    policy = robot.POLICIES[workload.recipe]
    dataset = LeRobotDataset(
        _NAME,
        folder,
        delta_timestamps=policy.delta_timestamps,
        image_transforms=v2.RandomResizedCrop(CROP, robot.SCALE) if policy.crops else None,
        video_backend=backend,
        return_uint8=True,
    )
    loader = DataLoader(
        dataset, workload.batch, shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )
    return lambda: loader
