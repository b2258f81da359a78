"""Loaders that read `s3://data/<folder>` through an empty cache of their own."""

import importlib
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from torch.utils.data import DataLoader

from ..workloads import CROP, Epochs, Workload
from .plain import photo_decoder, worker_options

BUCKET = "data"
SERVER_PID = "BENCHMARK_SERVER_PID"


def two_epochs(workload: Workload, folder: Path, *, library: str, **setting: Any) -> list[float]:
    """Samples a second in two epochs, then the CPU µs a sample of client and server in the first.

    The first epoch includes building the loader.
    """
    importlib.import_module(library)
    if workload.photos and library != "shardpipes":
        photo_decoder(setting["decoder"])  # imports are not timed
    load = globals()[f"_{library}"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        before, start = _cpu_seconds(), time.perf_counter()
        epochs = load(workload, folder, cache, **setting)
        rates, costs = [], []
        for _ in range(2):
            count = sum(len(batch[workload.fields[0]]) for batch in epochs())
            if count != workload.count:
                raise ValueError(f"an epoch held {count} samples, not {workload.count}")
            now = time.perf_counter()
            rates.append(count / (now - start))
            costs = costs or [
                1e6 * (b - a) / count for a, b in zip(before, _cpu_seconds(), strict=True)
            ]
            start = now
    return rates + costs


def _cpu_seconds() -> tuple[float, float]:
    """Those of the client, which is all else on the machine, and those of the server."""
    machine = psutil.cpu_times()
    server = sum(psutil.Process(int(os.environ[SERVER_PID])).cpu_times()[:2])
    return machine.user + machine.nice + machine.system + machine.softirq - server, server


def _url(folder: Path) -> str:
    return f"s3://{BUCKET}/{folder.name}"


def _shardpipes(
    workload: Workload, folder: Path, cache: str, *, workers: int = 0, local: bool = False
) -> Epochs:
    import shardpipes as sp

    shards = sp.list_shards(folder if local else _url(folder), cache_dir=cache)
    pipe = shards.shuffle_shards().split_by_rank().split_by_worker().read_paged()
    pipe = pipe.shuffle(workload.buffer)
    if workload.photos:
        pipe = pipe.decode({"image": sp.RandomResizedCrop(CROP, flip=True)})
    loader = DataLoader(pipe.batch(workload.batch), batch_size=None, **worker_options(workers))
    return lambda: loader


def _streaming(
    workload: Workload, folder: Path, cache: str, *, workers: int, decoder: str = "", **options: Any
) -> Epochs:
    from streaming import StreamingDataset

    crop = photo_decoder(decoder) if workload.photos else None

    class Photos(StreamingDataset):
        def __getitem__(self, index: int) -> dict[str, Any]:
            sample = super().__getitem__(index)
            return {**sample, "image": crop(sample["image"])}

    dataset = (Photos if crop else StreamingDataset)(
        remote=_url(folder), local=cache, shuffle=True, batch_size=workload.batch, **options
    )
    for stream in dataset.streams:  # forked workers would share its connection, and stall
        stream._downloader.clean_up()
    loader = DataLoader(dataset, workload.batch, **worker_options(workers))
    return lambda: loader


def _litdata(
    workload: Workload, folder: Path, cache: str, *, workers: int, decoder: str = "", **options: Any
) -> Epochs:
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # its fast path otherwise wants TLS
    if workload.photos:
        crop = photo_decoder(decoder)
        options["transform"] = lambda sample: {**sample, "image": crop(sample["image"])}
    # Taken one at a time, each sample of a chunk that two workers share reads that whole chunk.
    options = {"batch_decode": -1, "item_shuffle_window": "full", **options}
    dataset = StreamingDataset(_url(folder), cache, shuffle=True, drop_last=False, **options)
    loader = StreamingDataLoader(dataset, batch_size=workload.batch, **worker_options(workers))
    return lambda: loader


def _webdataset(
    workload: Workload, folder: Path, cache: str, *, cached: bool, **setting: Any
) -> Epochs:
    """It has no S3 client, so curl reads the same objects from the same server."""
    from . import webdataset

    base = f"{os.environ['AWS_ENDPOINT_URL']}/{BUCKET}/{folder.name}"
    urls = [f"{base}/{path.name}" for path in sorted(folder.glob("*.tar"))]
    loader = webdataset.load(workload, folder, **setting)()
    source = webdataset.wds.WebDataset(
        urls, shardshuffle=len(urls), cache_dir=cache if cached else None
    )
    # The shuffle and the decoding are those of the local benchmark.
    loader.dataset.pipeline[:-2] = source.pipeline
    return lambda: loader
