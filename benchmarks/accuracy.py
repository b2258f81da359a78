"""Whether a model learns as well from our RandAugment recipe as from torchvision's.

Each of 100 photos is a class. A small network trains on augmented crops of them, and must then
recognise the photos when seen askew and in other light, which Pillow and numpy draw. Two further
arms leave out RandAugment, and all augmentation, to show that the task needs both.
"""

import io
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

import shardpipes as sp
from shardpipes.recipes import imagenet

from . import command
from .synthetic import kept
from .workloads import workloads

SIZE, BATCH, STORED_SIDE = 32, 50, 96
Batches = Iterable[dict[str, torch.Tensor]]


def by_recipe(folder: Path, seed: int, preset: Any) -> Batches:
    return imagenet.train(folder, BATCH, size=SIZE, preset=preset).with_seed(seed)


def unaugmented(folder: Path, seed: int) -> Batches:
    samples = sp.list_shards(folder).read_paged().shuffle(50_000, seed=seed)
    return samples.decode({"image": sp.Resize((SIZE, SIZE))}).batch(BATCH)


def by_torchvision(folder: Path, seed: int) -> Iterator[dict[str, torch.Tensor]]:
    """From the same stored files. It draws from torch's global generator, which is seeded."""
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip(), v2.RandAugment(2, 9)]
    transform = v2.Compose([*steps, v2.PILToTensor()])
    for batch in sp.list_shards(folder).read_paged().shuffle(50_000, seed=seed).batch(BATCH):
        images = [transform(Image.open(io.BytesIO(file))) for file in batch["image"]]
        yield {"image": torch.stack(images), "label": batch["label"]}


ARMS = {
    "torchvision, RandAugment": by_torchvision,
    "ours, RandAugment": lambda folder, seed: by_recipe(folder, seed, "randaugment"),
    "ours, crop and flip": lambda folder, seed: by_recipe(folder, seed, "basic"),
    "no augmentation": unaugmented,
}


def seen_anew(file: bytes, rng: np.random.Generator) -> np.ndarray:
    """A turned and skewed part of a photo, with another exposure and gamma."""
    image = Image.open(io.BytesIO(file))
    angles = np.radians(rng.uniform(-20, 20) + np.array([225, 135, 45, 315]))
    radii = min(image.size) * rng.uniform(0.35, 0.6) * rng.uniform(0.85, 1.15, (4, 1))
    center = np.array(image.size) * rng.uniform(0.4, 0.6, 2)
    corners = center + radii * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    quad, smooth = corners.ravel().tolist(), Image.Resampling.BILINEAR
    view = image.transform((2 * SIZE, 2 * SIZE), Image.Transform.QUAD, quad, smooth).reduce(2)
    lit = rng.uniform(0.7, 1.3) * (np.asarray(view) / 255) ** rng.uniform(0.7, 1.4)
    return (255 * lit.clip(0, 1)).round().astype(np.uint8)


def trained(batches: Batches, classes: int, steps: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in [(3, 16), (16, 32), (32, 64)]:
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=steps)
    for batch in batches:
        optimizer.zero_grad()
        logits = model(imagenet.normalize(batch["image"]))
        nn.functional.cross_entropy(logits, batch["label"]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def summary(name: str, scores: Sequence[float], reference: Sequence[float]) -> dict[str, Any]:
    errors = [statistics.variance(each) / len(each) for each in (scores, reference)]
    difference = statistics.mean(scores) - statistics.mean(reference)
    against = f"{difference:+.1f} ± {sum(errors) ** 0.5:.1f}"
    return {
        "Trained on": name,
        "Accuracy, %": statistics.mean(scores),
        "Less torchvision's, ± standard error": "" if scores is reference else against,
        "Each seed": ", ".join(f"{score:.1f}" for score in scores),
    }


def main() -> None:
    parser = command.parser("benchmarks.accuracy", __doc__)
    options = parser.parse_args()
    if not (options.photos or options.quick):
        parser.error("give --photos DIR, or --quick")
    torch.set_num_threads(1)
    workload = workloads(options.data, options.photos, options.quick)["photos"]
    seeds, steps = (2, 10) if options.quick else (6, 400)
    paths = workload.photos[:: max(1, len(workload.photos) // 100)][:100]
    files = [sp.Jpeg(90, STORED_SIDE)(path.read_bytes()) for path in paths]
    labels = np.arange(steps * BATCH) % len(files)
    samples = [{"image": files[label], "label": label} for label in labels.tolist()]
    folder = kept(workload.folder / f"accuracy-{steps}", lambda out: sp.write_paged(samples, out))

    rng, truth = np.random.default_rng(0), labels[:3000]
    views = torch.from_numpy(np.stack([seen_anew(files[label], rng) for label in truth]))
    tests = imagenet.normalize(views.movedim(-1, 1))
    scores: dict[str, list[float]] = {name: [] for name in ARMS}
    for name, arm in ARMS.items():
        for seed in range(seeds):
            torch.manual_seed(seed)
            model = trained(arm(folder, seed), len(files), steps)
            with torch.no_grad():
                scores[name].append(100 * float((model(tests).argmax(1).numpy() == truth).mean()))
    reference = scores["torchvision, RandAugment"]
    lines = [summary(name, each, reference) for name, each in scores.items()]
    command.publish("accuracy", {"Accuracy": lines}, options)


if __name__ == "__main__":
    main()
