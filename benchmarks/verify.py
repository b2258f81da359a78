"""Whether an epoch holds the workload's samples: each of them once, shuffled and augmented."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from PIL import Image

from . import robot
from .traces import TRACES
from .workloads import CLIP_FRAMES, CROP, VIEWS, Sounds, Workload

_AUGMENTED = 512  # samples that are checked of a recipe, whose epochs take long
_HASHED_BYTES = 1 << 20


class WrongSamplesError(Exception):
    pass


def verify(workload: Workload, batches: Iterable[dict[str, Any]]) -> None:
    if isinstance(workload, Sounds):
        from .contenders import sounds  # only now, since it needs soundfile

        if problem := sounds.verify(workload, batches):
            raise WrongSamplesError(problem)
        return
    expected = workload.count
    if workload.recipe in TRACES:
        expected = min(expected, _AUGMENTED)
        batches = itertools.islice(batches, -(-expected // workload.batch))
    columns = (_columns(workload, batch) for batch in batches)
    identify = _identify_photos if workload.photos else _identify_arrays
    if workload.recipe in robot.POLICIES:
        order = _identify_frames(workload, batches)
    elif workload.photos or workload.arrays:
        order = identify(workload, columns)
    else:
        order = _identify_texts(workload, batches)
    # A loader that only makes full batches fills the last one from its next epoch.
    if len(order) == -(-expected // workload.batch) * workload.batch:
        order = order[:expected]
    if not len(order) == (found := len(set(order) & set(range(workload.count)))) == expected:
        raise WrongSamplesError(f"{len(order)} samples held {found} of the {expected}.")
    if np.mean(np.diff(order) == 1) > 0.5:
        raise WrongSamplesError("The samples are not shuffled.")


def _columns(workload: Workload, batch: dict[str, Any]) -> list[np.ndarray]:
    """The arrays of a batch. Each view of an image is one."""
    by_name = {key.split(".")[0]: value for key, value in batch.items()}
    if workload.recipe == "clip":
        return [_first_frames(np.asarray(batch["video"])), np.asarray(batch["label"])]
    if workload.recipe not in VIEWS:
        return [np.asarray(by_name[name]) for name in workload.fields]
    views = by_name["image"]
    if isinstance(views, dict):
        views = [view for stacked in views.values() for view in stacked.unbind(1)]
    return [*map(np.asarray, views), np.asarray(by_name["label"])]


def _first_frames(clips: np.ndarray) -> np.ndarray:
    if clips.shape[1] != CLIP_FRAMES or (clips[:, 1:] == clips[:, :-1]).all(axis=(2, 3, 4)).any():
        raise WrongSamplesError(f"A clip does not have {CLIP_FRAMES} different frames.")
    return clips[:, 0]


def _identify_arrays(workload: Workload, batches: Iterable[list[np.ndarray]]) -> list[int]:
    """By every byte. A sample that is not in the workload is -1."""
    known = {digest: index for index, digest in enumerate(_digests(workload.mapped.values()))}
    return [known.get(digest, -1) for columns in batches for digest in _digests(columns)]


def _digests(columns: Iterable[np.ndarray]) -> Iterator[int]:
    parts = [np.ascontiguousarray(c).reshape(len(c), -1).view(np.uint8) for c in columns]
    step = max(1, _HASHED_BYTES // sum(part.shape[1] for part in parts))
    for at in range(0, max(map(len, parts)), step):
        yield from map(xxhash.xxh3_64_intdigest, np.hstack([p[at : at + step] for p in parts]))


def _identify_texts(workload: Workload, batches: Iterable[dict[str, Any]]) -> list[int]:
    pairs = (zip(map(int, batch["label"]), batch["text"], strict=True) for batch in batches)
    return [n if workload[n]["text"] == text else -1 for each in pairs for n, text in each]


def _identify_frames(workload: Workload, batches: Iterable[dict[str, Any]]) -> list[int]:
    """By index. Windows must be exact, and some samples' cameras look like what was recorded."""
    policy, order = robot.POLICIES[workload.recipe], []
    for batch in batches:
        index = np.asarray(batch["index"])[:, None]
        first = index - index % robot.EPISODE
        last = np.minimum(first + robot.EPISODE, workload.count) - 1
        due = {name: index + frames for name, frames in policy.offsets.items()}
        taken = {name: frames.clip(first, last) for name, frames in due.items()}
        padded = all(np.array_equal(batch[f"{n}_is_pad"], due[n] != taken[n]) for n in due)
        if not (padded and np.array_equal(batch["action"][..., 0], taken["action"])):
            raise WrongSamplesError("The windows are not those that were asked for.")
        for number, name in enumerate(robot.CAMERAS):
            frames, size = taken.get(name, index)[0], (CROP, CROP) if policy.crops else robot.SIZE
            images = np.asarray(batch[name][0]).reshape(len(frames), 3, *size).transpose(0, 2, 3, 1)
            recorded = np.array([robot.pictures(workload.photos, n)[number] for n in frames])
            if policy.crops:  # of most of the picture, so they have nearly its colour
                images, recorded = images.mean(axis=(1, 2)), recorded.mean(axis=(1, 2))
            if np.abs(images - recorded.astype(float)).mean() > (20 if policy.crops else 8):
                raise WrongSamplesError(f"{name} does not show frame {index[0, 0]}.")
        order += index.ravel().tolist()
    return order


def _identify_photos(workload: Workload, batches: Iterable[list[np.ndarray]]) -> list[int]:
    """By label. Crops are random, so their colours can only be expected to follow the photos'."""
    sizes = [view.size for view in VIEWS.get(workload.recipe, [])] or [CROP]
    traces = TRACES.get(workload.recipe, {})
    originals = np.array([_mean_colour(path, workload.recipe) for path in workload.photos])
    order, colours, seen = [], [], Counter[str]()
    for *views, labels in batches:
        views = list(map(_as_pixels, views))
        if (shapes := [view.shape[1:] for view in views]) != [(n, n, 3) for n in sizes]:
            raise WrongSamplesError(f"A sample's images are {shapes}.")
        order += labels.ravel().tolist()
        colours += list(np.mean([view[:, ::8, ::8].mean(axis=(1, 2)) for view in views], axis=0))
        for view in views:
            for image, colour in zip(view, originals[labels.ravel() % len(originals)], strict=True):
                seen.update(name for name, (has, _) in traces.items() if has(image, colour))
    expected = originals[np.array(order) % len(originals)]
    # Augmentation changes colours, and brightness the most.
    measures = {"hue": (1, 0, -1)} | ({} if traces else {"brightness": (1, 1, 1)})
    least = 0.25 if traces else 0.7
    for what, weights in measures.items():
        if not np.corrcoef(np.dot(colours, weights), expected @ weights)[0, 1] > least:
            raise WrongSamplesError(f"The {what} of the crops is not that of their photos.")
    for name, (_, least) in traces.items():
        if (share := seen[name] / len(order) / len(sizes)) < least:
            raise WrongSamplesError(f"Only {share:.0%} of the images are {name}.")
    return order


def _as_pixels(images: np.ndarray) -> np.ndarray:
    """(B, H, W, 3) on the scale of uint8. TurboLoader has only floats, from 0 to 1."""
    images = images.transpose(0, 2, 3, 1) if images.shape[1] == 3 else images
    return images if images.dtype == np.uint8 else images * np.float32(255)


def _mean_colour(photo: Path, recipe: str) -> np.ndarray:
    if recipe == "clip":  # its video shows only the middle of a photo
        from .contenders.video import footage

        return np.mean([frame[::8, ::8] for frame in footage(photo, 60)], axis=(0, 1, 2))
    image = Image.open(photo)
    image.draft("RGB", (32, 32))
    return np.asarray(image.convert("RGB")).mean(axis=(0, 1))
