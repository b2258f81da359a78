"""2,000 Parquet files at 30 ms a request: the time to the first batch, and what a rank fetches."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import shardpipes as sp

from . import command, machine, synthetic
from .isolated import first_batch_seconds, isolated

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.hub import TOKEN, Hub
from support.servers import file_server, s3_options

LATENCY = 0.03
RANKS = 8
ROWS, DISTINCT = 1000, 16


def write(count: int, folder: Path) -> None:
    """Files of 1,000 texts of 1 KB. All but the first few are hard links, to spare the disk."""
    import datasets

    (folder / "data").mkdir()
    paths = [folder / f"data/train-{n:05}-of-{count:05}.parquet" for n in range(count)]
    for number, path in enumerate(paths):
        if number >= DISTINCT:
            path.hardlink_to(paths[number % DISTINCT])
            continue
        rng = np.random.default_rng(number)
        rows = {"id": list(range(ROWS)), "text": [rng.bytes(500).hex() for _ in range(ROWS)]}
        datasets.Dataset.from_dict(rows).to_parquet(path)


def chain(source: str, options: dict[str, Any], cache: str) -> sp.Pipe:
    shards = sp.list_shards(source, storage_options=options, cache_dir=cache).shuffle_shards()
    share = shards.split_by_rank(rank=1, world_size=RANKS).split_by_worker()
    return share.read_parquet().shuffle(10_000).batch(256)


def measure(
    source: str, options: dict[str, Any], servers: list[Any], files: list[Path], rounds: int
) -> dict[str, Any]:
    firsts, nexts = [], []
    for server in servers:
        server.latency = LATENCY
    for turn in range(rounds):
        for server in servers:
            server.log.clear()
        with tempfile.TemporaryDirectory() as cache:
            make = partial(chain, source, options, cache)
            firsts.append(first_batch_seconds(make))
            nexts.append(first_batch_seconds(make))
            if turn == rounds - 1:
                rows = isolated(lambda make=make: sum(len(b["id"]) for b in make().loader(2)))
    assert rows == len(files) * ROWS // RANKS
    share = sum(file.stat().st_size for file in files) / RANKS
    return {
        "First batch, s": median(firsts),
        "The next time, s": median(nexts),
        "Fetched / share": sum(server.fetched() for server in servers) / share,
        "Requests": sum(len(server.log) for server in servers),
    }


def main() -> None:
    options = command.parser(__spec__.name, __doc__).parse_args()
    machine.pin()
    count, rounds = (24, 1) if options.quick else (2000, 3)
    folder = synthetic.kept(options.data / f"hub-{count}", partial(write, count))
    files = list(folder.glob("data/*"))
    with Hub() as hub, file_server(options.data) as bucket:
        os.environ.update(HF_ENDPOINT=hub.url, HF_TOKEN=TOKEN, AWS_EC2_METADATA_DISABLED="true")
        hub.push("bench/texts", folder)
        stores = {
            "Hub": ("hf://datasets/bench/texts", {}, [hub.api, hub.cdn]),
            "S3": (f"s3://{folder.name}/data", s3_options(bucket.url), [bucket]),
        }
        lines = [
            {"Store": name, **measure(*store, files, rounds)} for name, store in stores.items()
        ]
    title = f"One of {RANKS} ranks on {count:,} Parquet files, at {LATENCY * 1000:.0f} ms a request"
    command.publish("hub", {title: lines}, options)


if __name__ == "__main__":
    main()
