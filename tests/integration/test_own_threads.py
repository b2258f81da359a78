"""Our work stays off the thread pools of torch and OpenCV, which spin and do not survive a fork."""

import subprocess
import sys

import pytest

SCRIPT = """
import io, multiprocessing, os, sys, threading
import cv2, numpy as np, torch
from PIL import Image
import shardpipes as sp
from shardpipes import augment as A

def foreign():
    return len(os.listdir("/proc/self/task")) - threading.active_count()

rows = np.ones((8, 1 << 18), "f4")
for name, data in {"a": rows, "b": rows.astype("f8")}.items():
    sp.write_npy(f"{name}.npy", data)
pixels = np.random.default_rng(0).integers(0, 256, (600, 700, 3), np.uint8)
Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG")
stored, listed = sp.list_shards("a.npy").read_npy(), sp.from_iterable([{"data": r} for r in rows])
images = sp.from_iterable([{"image": jpeg.getvalue()}, {"image": pixels}])
floats = sp.from_iterable([{"image": pixels.astype("f4")}])
tokens = sp.from_iterable([{"input_ids": np.arange(1 << 16)}] * 2)
videos = sp.from_iterable([{"clip": sp.Video(rate=25)(np.zeros((2, 48, 64, 3), np.uint8))}])
jitter = A.ColorJitter(0.4, 0.4, 0.4, 0.1), A.GaussianBlur(9), A.RandAugment(8)
pipes = [
    stored.batch(4),
    listed.batch(4),
    sp.mix([stored, listed]).batch(8),
    sp.list_shards("*.npy").read_npy().batch(16),
    sp.from_iterable([rows[0], rows[0, 9:]]).batch(2, collate=sp.Pad()),
    tokens.pack(1 << 16).batch(2).map(sp.flatten_packed),
    images.decode({"image": sp.RandomResizedCrop(512).then(*jitter)}, threads=0).batch(2),
    floats.decode({"image": sp.Resize(300, mode="keep")}, threads=0).batch(1),
    videos.decode({"clip": sp.Clip(2, image=sp.Resize(224))}, threads=0).batch(1),
]
torch.set_num_threads(2)
before = foreign()
for pipe in pipes:
    list(pipe)
    assert foreign() <= before, pipe
pipes.append(stored.batch(4).map(lambda batch: batch["data"] + 1))
for pipe in pipes:
    pipe.peek()
assert torch.get_num_threads() == 2
child = multiprocessing.get_context("fork").Process(target=lambda: [*map(list, pipes)], daemon=True)
child.start()
child.join(100)
sys.exit(child.exitcode != 0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.timeout(300)
def test_no_pool_is_started_and_a_fork_after_peek_runs(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
