"""A small copy of the layout in which each recipe's data is distributed."""

import io
import json
import tarfile

import numpy as np
import torch
from PIL import Image

from shardpipes.recipes import (
    cifar,
    image_text,
    imagenet,
    latents,
    lerobot,
    segmentation,
    tokens,
    video_clips,
    volumes,
)
from support import robots
from support.peer_writers import make_mds, make_tar, tar_bytes

WNIDS = ["n01440764", "n01751748", "n02119789"]
VAL_LABELS = [1, 2, 0, 0, 2, 1, 1]
EPISODES = [12, 1, 5]
SHAPES = {"latents_256": (4, 2, 2), "caption_latents": (3, 5)}


def encoded(pixels, format="PNG"):
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, format)
    return file.getvalue()


def grey(number, format="JPEG"):
    """An image whose shade tells its number through any crop."""
    return encoded(np.full((40, 56, 3), 10 * number, np.uint8), format)


def numbers_of(images):
    return (images.float().mean((-3, -2, -1)) / 10).round().long()


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def joined(batches):
    batches = list(batches)
    return {
        name: torch.cat([batch[name] for batch in batches])
        if isinstance(value, torch.Tensor)
        else [item for batch in batches for item in batch[name]]
        for name, value in batches[0].items()
    }


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, value in ours.items():
        assert np.array_equal(value, theirs[name]), name


def make_imagenet(root):
    for number in range(14):
        wnid = WNIDS[number % 3]
        put(root / "train" / wnid / f"{wnid}_{number}.JPEG", grey(number))
    for number in range(len(VAL_LABELS)):
        put(root / "val" / f"ILSVRC2012_val_{number + 1:08d}.JPEG", grey(number))
    imagenet.prepare(root / "train", root / "paged", max_side=48)
    return root / "paged"


def cifar_images(count):
    return np.random.default_rng(0).integers(1, 256, (count, 3, 32, 32), np.uint8)


def make_cifar(root):
    rows = [bytes([n]) + image.tobytes() for n, image in enumerate(cifar_images(207))]
    files = {f"data_batch_{n + 1}.bin": b"".join(rows[40 * n :][:40]) for n in (3, 0, 4, 2, 1)}
    files |= {"test_batch.bin": b"".join(rows[200:]), "readme.html": b"", "batches.meta.txt": b"a"}
    cifar.prepare(archive(root / "cifar-10-binary.tar.gz", "cifar-10-batches-bin", files), root)
    return root / "train"


def archive(path, folder, files):
    with tarfile.open(path, "w:gz") as tar:
        for name, data in files.items():
            info = tarfile.TarInfo(f"{folder}/{name}")
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def caption(number):
    return "" if number == 2 else f"número {number}"


def make_image_text(root, extension="jpg"):
    """Sample 4 has a broken image and 9 no caption. Every download of the second shard failed."""
    for shard, numbers in enumerate([range(8), [], range(8, 13)]):
        members = []
        for n in numbers:
            image = b"<html>" if n == 4 else grey(n, {"jpg": "JPEG"}.get(extension, extension))
            parts = {extension: image, "json": json.dumps({"status": "success"}).encode()}
            parts |= {} if n == 9 else {"txt": caption(n).encode()}
            members += [(f"{shard:05d}{n:04d}.{name}", data) for name, data in parts.items()]
        put(root / f"{shard:05d}.tar", tar_bytes(members, tarfile.PAX_FORMAT))
        put(root / f"{shard:05d}.parquet", b"PAR1")
        put(root / f"{shard:05d}_stats.json", b"{}")
    return root


def lengths(texts):
    return torch.tensor([len(text) for text in texts])


def classes_of(height, width):
    """Squares of the classes 0, 40, ... 200, so that a blend of two is no class."""
    rows, columns = np.indices((height, width)) // 16
    return (40 * ((rows * 2 + columns) % 6)).astype(np.uint8)


def make_segmentation(root):
    members = []
    for n, size in enumerate([(96, 128), (40, 50), (128, 64), (64, 64), (200, 300)]):
        mask = Image.fromarray(classes_of(*size))
        photo = encoded(mask.convert("RGB"), "JPEG")
        if n % 2:
            mask.putpalette(np.random.default_rng(0).bytes(768))
        members += [(f"{n}.jpg", photo), (f"{n}.png", encoded(mask))]
    return make_tar(root / "00000.tar", members)


def latent(number, name):
    shape = SHAPES[name]
    return (number + np.arange(np.prod(shape)) / 32).astype(np.float16).reshape(shape)


def make_latents(root):
    columns = dict.fromkeys(["caption_latents", "jpg", "latents_256"], ("bytes", None))
    rows = [
        (latent(n, "caption_latents").tobytes(), b"unused", latent(n, "latents_256").tobytes())
        for n in range(11)
    ]
    make_mds(root, columns, [rows[:7], rows[7:]])
    return root


def make_volumes(root):
    label = np.arange(7 * 6 * 8 * 10, dtype=np.int16).reshape(7, 6, 8, 10)
    image = np.stack([label, -label], 1).astype(np.float32)
    for n, part in enumerate([slice(4), slice(4, 7)]):
        np.save(root / f"image_{n}.npy", image[part])
        np.save(root / f"label_{n}.npy", label[part])
    return {name: f"{root}/{name}_*.npy" for name in ("image", "label")}


def make_video_clips(root):
    first = 0
    for name, count in zip(["take1", "take2", "take10"], EPISODES, strict=True):
        for frame in range(count):
            put(root / "frames" / name / f"frame{frame}.jpg", grey(first + frame))
        put(root / "frames" / name / "notes.txt", b"no frame")
        first += count
    video_clips.prepare(root / "frames", root / "paged")
    return root / "paged"


def make_tokens(root):
    for n, part in enumerate(np.split(np.arange(40_000, 40_107, dtype=np.uint16), [50])):
        part.tofile(root / f"train_{n}.bin")
    return root


def make_lerobot(root):
    return robots.make(root, "v3.0")


RECIPES = {
    imagenet: (make_imagenet, {"size": 16}, {}),
    cifar: (make_cifar, {}, {}),
    image_text: (make_image_text, {"size": 16, "tokenize": lengths}, {}),
    segmentation: (make_segmentation, {"size": (200, 300)}, {}),
    latents: (make_latents, {"shapes": SHAPES}, {}),
    volumes: (make_volumes, {}, {"patch": (2, 3, 4)}),
    video_clips: (make_video_clips, {"size": 8, "frames": 3, "dilation": 2}, {}),
    lerobot: (
        make_lerobot,
        {"delta_timestamps": {robots.FRONT: [-0.1, 0], "action": [0, 0.3]}},
        {},
    ),
    tokens: (make_tokens, {"length": 8, "dtype": "uint16"}, {}),
}


def on_ranks(monkeypatch, world, pipe):
    shares = []
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", str(world))
        for rank in range(world):
            patch.setenv("RANK", str(rank))
            pipe.set_epoch(0)
            shares.append(list(pipe))
            assert len(shares[-1]) == len(shares[0]) == len(pipe) > 0
    return joined(batch for share in shares for batch in share)
