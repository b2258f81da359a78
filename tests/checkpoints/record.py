"""Record golden checkpoints and their datasets with the installed version of shardpipes.

    python -m checkpoints.record tests/golden/checkpoints-v3

Run it with a release, from a path that has `tests`. It keeps the datasets and cases that are there.
"""

import gzip
import hashlib
import json
import os
import struct
import sys
import tarfile
import tempfile
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
from checkpoints.cases import CASES, as_rank, identities, stateful_loader
from support import robots, videos
from support.peer_writers import make_beton, make_mds, make_tar, tar_bytes
from support.photos import saved
from support.sounds import sound
from support.tokens import write_megatron

import shardpipes as sp
from shardpipes.recipes import coco

EPOCHS = (0, 2)
SHARDS = [range(*ends) for ends in pairwise([0, 1300, 1450, 2150, 2503])]
PADDING = bytes(1500)  # so that a block of 1 MiB is smaller than the largest shard


def summary(ids):
    """The count, the first values and a hash of a long order."""
    return [len(ids), ids[:4], hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:12]]


def rest_of_epoch(case, state):
    """For each rank of the case's last job, a summary of the samples that follow `state`."""
    found, world = [], case.worlds[-1]
    for rank in range(world):
        with as_rank(rank, world):
            if case.workers is None:
                (items := case.build()).restore(state)
            else:
                (items := stateful_loader(case)).load_state_dict(state[rank])
            found.append(summary(identities(case, items)))
    return found


def _checkpoint(case, epoch):
    """Each job takes a third of the steps that are left in the epoch."""
    state = None
    for world in case.worlds[:-1] or case.worlds:
        with as_rank(0, world):
            pipe = case.build()
            pipe.restore(state) if state else pipe.set_epoch(epoch)
            step = (state["step"] if state else 0) + max(1, sum(1 for _ in pipe) // 3)
            state = json.loads(json.dumps(pipe.checkpoint(epoch, step)))
    return state


def _loader_states(case, epoch):
    states = []
    for rank in range(case.worlds[0]):
        with as_rank(rank, case.worlds[0]):
            loader = stateful_loader(case)
            loader.dataset.set_epoch(epoch)
            list(islice(loader, 3))
            states.append(json.loads(json.dumps(loader.state_dict())))
    return states


def _put(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


def _write_tables():
    rows = [
        {"id": n, "label": n % 7 % 3, "episode": n // 37, "padding": PADDING} for n in range(2503)
    ]
    sp.write_paged(rows, "paged", shard_bytes=1500_000)
    for folder in ("parquet", "arrow", "tar", "npy"):
        os.mkdir(folder)
    for number, ids in enumerate(SHARDS):
        table = pa.Table.from_pylist(rows[ids.start : ids.stop])
        pq.write_table(table, f"parquet/{number}.parquet", row_group_size=230)
        pa.feather.write_feather(table, f"arrow/{number}.arrow", "uncompressed", chunksize=230)
        members = [m for n in ids for m in ((f"{n}.cls", b"%d" % n), (f"{n}.bin", PADDING[:500]))]
        make_tar(Path(f"tar/{number}.tar"), members)
        _put(f"tar-gz/{number}.tar.gz", gzip.compress(tar_bytes(members[:100]), mtime=0))
        lines = (json.dumps({"id": n, "text": " " * 1000}) + "\n" for n in ids)
        _put(f"jsonl/{number}.jsonl", "".join(lines).encode())
        np.save(f"npy/{number}.npy", np.zeros((len(ids), 1500), np.uint8))
    columns = {"id": ("int", 8), "padding": ("bytes", None)}
    shards = [[(struct.pack("<q", n), PADDING) for n in ids] for ids in SHARDS]
    make_mds(Path("mds"), columns, shards)
    make_mds(Path("mds-gz"), columns, shards, compression="gz")
    make_beton(Path("data.beton"), range(2503), page=8192)
    for n in range(1100):
        _put(f"folders/{n % 3}/{n}.jpg", b"%d" % n)
    lines = (f"folders/{n % 3}/{n}.jpg,{n}\n" for n in range(1100))
    Path("folders.csv").write_text("file,label\n" + "".join(lines))
    for version in ("v2.1", "v3.0"):
        robots.make(Path(f"lerobot-{version}"), version, (400, 90, 250, 37, 330), cameras=())
    robots.make(Path("lerobot-cameras"), "v3.0", cameras=(robots.WRIST,))


def _write_tokens():
    lengths = np.random.default_rng(0).integers(2, 16, 2503)
    ids = np.repeat(np.arange(1, 2504, dtype=np.uint16), lengths)
    write_megatron(Path("megatron.bin"), ids, lengths)
    ids[np.cumsum(lengths) - 1] = 0
    ids.tofile("flat.bin")
    (ids[:5000] + 10_000).tofile("other.bin")
    turns = [np.full(size, n + 1, np.int32) for n, size in enumerate(lengths[:300])]
    types = {"input_ids": "ragged", "labels": "ragged"}
    sp.write_paged([{"input_ids": t, "labels": t} for t in turns], "chat", types=types)


def _write_media():
    sizes = [(16, 24) if n % 3 else (24, 16) for n in range(31)]
    photos = [saved(np.full((*size, 3), 128, np.uint8)) for size in sizes]
    sp.write_paged([{"image": data, "label": n} for n, data in enumerate(photos)], "photos")
    frames = [{"image": data, "episode": n // 9, "id": n} for n, data in enumerate(photos)]
    sp.write_paged(frames, "frames")
    rows = [
        {"image": {"bytes": data, "path": "a.jpg"}, "label": n} for n, data in enumerate(photos)
    ]
    pq.write_table(pa.Table.from_pylist(rows), "photos.parquet", row_group_size=8)
    sp.write_paged({"image": np.zeros((31, 3, 32, 32), np.uint8), "label": np.arange(31)}, "cifar")
    pairs = [
        {
            "__key__": str(n),
            "jpg": photos[n],
            "png": saved(np.full(size, n, np.uint8), "PNG"),
            "txt": str(n),
            "json": {"height": size[0], "width": size[1]},
        }
        for n, size in enumerate(sizes)
    ]
    sp.write_tar(pairs, "pairs", shard_bytes=60_000)
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "thing"}]}
    for n, (height, width) in enumerate(sizes):
        _put(f"coco-photos/{n}.jpg", photos[n])
        content["images"].append(
            {"id": n, "file_name": f"{n}.jpg", "height": height, "width": width}
        )
        box = {"bbox": [2, 2, 8, 8], "segmentation": [[2, 2, 10, 2, 10, 10]]}
        content["annotations"].append({"image_id": n, "category_id": 1, "iscrowd": 0, **box})
    Path("coco.json").write_text(json.dumps(content))
    coco.prepare("coco.json", "coco-photos", "coco")
    rows = [(np.full(4, n, np.float16).tobytes(),) for n in range(31)]
    make_mds(Path("latents"), {"z": ("bytes", None)}, [rows[:20], rows[20:]])
    os.mkdir("volumes")
    labels = np.arange(1, 18, dtype=np.uint8).repeat(64).reshape(17, 4, 4, 4)
    np.save("volumes/label.npy", labels)
    np.save("volumes/image.npy", labels[:, None].astype(np.float32))
    for n in range(13):
        _put(f"videos/{n}.mp4", videos.encode(count=3, size=(32, 32)))
    sounds = [sound("wav", (1 + n * 7 % 6) / 100, 8000, 1) for n in range(31)]
    utterances = [{"__key__": str(n), "wav": data, "txt": str(n)} for n, data in enumerate(sounds)]
    sp.write_tar(utterances, "speech")


def main(stem):
    golden = Path(f"{stem}.json").absolute()
    archive = golden.with_name("checkpoints-v2-data.tar.xz")  # all versions share the datasets
    recorded = json.loads(golden.read_text()) if golden.exists() else {}
    os.environ["SHARDPIPES_CACHE_DIR"] = tempfile.mkdtemp()
    if not archive.exists():
        os.chdir(tempfile.mkdtemp())
        _write_tables(), _write_tokens(), _write_media()
        with tarfile.open(archive, "w:xz", format=tarfile.GNU_FORMAT) as tar:
            tar.add(".")
    os.chdir(tempfile.mkdtemp())
    with tarfile.open(archive) as tar:
        tar.extractall(filter="data")
    for name, case in CASES.items():
        if name not in recorded:
            take = _checkpoint if case.workers is None else _loader_states
            try:
                states = [take(case, epoch) for epoch in EPOCHS]
                recorded[name] = [{"state": s, "rest": rest_of_epoch(case, s)} for s in states]
            except Exception as error:  # a release may refuse a chain that a later one takes
                print(f"not recorded: {name}: {error!r}")
    lines = (f"{json.dumps(k)}:{json.dumps(v, separators=',:')}" for k, v in recorded.items())
    golden.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1])
