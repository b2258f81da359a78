"""Five random seconds of long FLAC files, as mono at 16 kHz: the data, and the ways to load it."""

import io
import random
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
from torch.utils.data import DataLoader

from ..workloads import SOUND_RATE, SOUND_SECONDS, Epochs, Sounds
from .plain import TAR_SHARDS, add_member, worker_options

_SIZE = SOUND_SECONDS * SOUND_RATE


def write_files(workload: Sounds, folder: Path) -> None:
    """Muffled noise, in which no place is like another."""
    for index in range(workload.files):
        shape = (workload.seconds * workload.rate // 4, workload.channels)
        noise = np.random.default_rng(index).normal(0, 0.03, shape).astype(np.float32)
        soundfile.write(folder / f"{index}.flac", soxr.resample(noise, 1, 4, "LQ"), workload.rate)


def write_tar(workload: Sounds, folder: Path) -> None:
    for number, indexes in enumerate(np.array_split(range(workload.files), TAR_SHARDS)):
        with tarfile.open(folder / f"{number:02}.tar", "w") as tar:
            for index in indexes.tolist():
                add_member(tar, index, "flac", workload.path(index).read_bytes())
                add_member(tar, index, "cls", str(index).encode())


def _finish(samples: np.ndarray, rate: int) -> torch.Tensor:
    """The quickest way that we know. `samples.mean(1)` would take longer than the resampling."""
    mono = samples if samples.ndim == 1 else (samples[:, 0] + samples[:, 1]) * np.float32(0.5)
    mono = mono if rate == SOUND_RATE else soxr.resample(mono, rate, SOUND_RATE)
    return torch.from_numpy(mono)[None]


class _Segments(torch.utils.data.Dataset):
    def __init__(self, workload: Sounds) -> None:
        self.workload = workload

    def __len__(self) -> int:
        return self.workload.count

    def __getitem__(self, index: int) -> dict[str, Any]:
        label = index % self.workload.files
        with soundfile.SoundFile(self.workload.path(label)) as file:
            size = SOUND_SECONDS * file.samplerate
            file.seek(random.randint(0, file.frames - size))
            return {"audio": _finish(file.read(size, "float32"), file.samplerate), "label": label}


def by_hand(workload: Sounds, folder: Path, *, workers: int) -> Epochs:
    """soundfile seeks in loose files, and only the segment is decoded."""
    loader = DataLoader(_Segments(workload), workload.batch, True, **worker_options(workers))
    return lambda: loader


def whole_file(sample: dict[str, Any]) -> dict[str, Any]:
    """For WebDataset: the whole file is decoded, but only the segment is mixed and resampled."""
    samples, rate = soundfile.read(io.BytesIO(sample["flac"]), dtype="float32")
    start = random.randint(0, len(samples) - SOUND_SECONDS * rate)
    segment = samples[start : start + SOUND_SECONDS * rate]
    return {"audio": _finish(segment, rate), "label": int(sample["cls"])}


def verify(workload: Sounds, batches: Any) -> str | None:
    """What is wrong with an epoch, if anything. Some clips are looked up in their files."""
    clips, labels = [], []
    for batch in batches:
        if batch["audio"].shape[1:] != (1, _SIZE) or batch["audio"].dtype != torch.float32:
            return f"A batch is {batch['audio'].dtype} of {batch['audio'].shape}."
        clips += list(batch["audio"][: 8 - len(clips), 0].numpy().copy())
        labels += batch["label"].tolist()
    if np.bincount(labels).tolist() != [workload.count // workload.files] * workload.files:
        return "The files do not come equally often."
    starts = set()
    for clip, label in zip(clips, labels, strict=False):
        whole = _finish(*soundfile.read(workload.path(label), dtype="float32"))[0].numpy()
        likeness = np.fft.irfft(np.fft.rfft(whole) * np.fft.rfft(clip, len(whole)).conj())
        starts.add(start := int(likeness.argmax()))
        # A peer's clip may start between two samples.
        if start + _SIZE > len(whole) or np.corrcoef(clip, whole[start:][:_SIZE])[0, 1] < 0.7:
            return f"A clip is not a segment of file {label}."
    return None if len(starts) > len(clips) // 2 else "The segments are not random."
