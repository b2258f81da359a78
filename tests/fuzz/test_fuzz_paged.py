"""Damaged and forged paged datasets give the right data or a DataError, and nothing else."""

import contextlib
import json
import multiprocessing
import os
import random
import resource
import struct

import numpy as np
import psutil
import pytest
import torch
import xxhash
from support.paged import MANIFEST, contents, flip, opened, plain, read, shard_paths, take
from support.sealed import MAGIC, seal

from shardpipes import DataError
from shardpipes.extend import Column
from shardpipes.writing import verify, write_paged

pytestmark = pytest.mark.fuzz
ROUNDS = 150 * int(os.environ.get("FUZZ_SCALE", 1))
ITEMS = [
    {"n": i // 9, "a": np.full(700, i), "r": np.arange(i % 4), "s": "é" * (i // 9), "j": [i]}
    for i in range(36)
]
ODD = [-1, 0, 1, 7, 4096, 2**31, 2**47, 2**63, 10**30, 0.5, None, True, "", "x", "fixed", "ragged"]
ODD += ["json", "mixed", "float64", "object", [], [0], [2**40] * 40, [[]], {}]


@pytest.fixture
def folder(tmp_path):
    assert write_paged(ITEMS, tmp_path, shard_bytes=105_000).shards == 2
    return tmp_path


def capped(fn):
    """Run `fn` in a process that can grow by half a gigabyte at most."""

    def run():
        limit = psutil.Process().memory_info().vms + (512 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        torch.set_num_threads(1)
        fn()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == 0


def read_somehow(source):
    with contextlib.suppress(DataError):
        dataset = opened(source)
        for column in dataset.columns.values():
            ids = np.arange(min(len(dataset), 100))
            with contextlib.suppress(DataError):
                list(column.take(ids, ids))
            if type(column).changes is not Column.changes:
                column.changes(len(ids))
        take(dataset, [len(dataset) - 1]).stack()
    with contextlib.suppress(DataError):
        verify(source)


def mutate(content, rng):
    """Replace or remove one value somewhere in a JSON document."""
    while True:
        key = rng.choice(list(content) if isinstance(content, dict) else range(len(content)))
        if not content[key] or not isinstance(content[key], dict | list) or rng.random() < 0.1:
            break
        content = content[key]
    if rng.random() < 0.1:
        del content[key]
    else:
        content[key] = json.loads(json.dumps(rng.choice(ODD)))


def forge(body, footer):
    """A shard whose checksums are all in order, whatever it holds."""
    pages = [body[at : at + 32768] for at in range(0, len(body), 32768)]
    table = b"".join(struct.pack("<Q", xxhash.xxh3_64_intdigest(page)) for page in pages)
    footer = {key: value for key, value in footer.items() if key != "checksum"}
    sealed = seal("footer", footer | {"table": xxhash.xxh3_64_hexdigest(table)})
    trailer = struct.pack("<QQ8s", len(sealed), xxhash.xxh3_64_intdigest(sealed), MAGIC)
    return bytes(body) + table + sealed + trailer


@pytest.mark.parametrize("manifest", [True, False])
def test_flips_and_cuts(folder, manifest):
    if not manifest:
        (folder / MANIFEST).unlink()
    rng, files, expected = random.Random(0), contents(folder), plain(ITEMS)
    for _ in range(ROUNDS):
        name = rng.choice(sorted(files))
        size = len(files[name])
        offset = rng.choice([rng.randrange(size), size - 1 - rng.randrange(min(size, 1200))])
        if rng.random() < 0.8:
            flip(folder / name, offset, rng.randrange(8))
        else:
            os.truncate(folder / name, offset)
        try:
            assert plain(read(folder)) == expected
        except DataError as error:
            assert name in str(error)
        assert name in [problem["file"] for problem in verify(folder)["problems"]]
        (folder / name).write_bytes(files[name])


def test_forged_manifests(folder):
    original, rng = (folder / MANIFEST).read_bytes(), random.Random(1)

    def rounds():
        for _ in range(ROUNDS):
            content = json.loads(original)
            del content["checksum"]
            mutate(content, rng)
            (folder / MANIFEST).write_bytes(seal("manifest", content))
            read_somehow(folder)
        rest = b'"fields":' + b"[" * 200_000
        first = b'{"checksum":"%016x",\n' % xxhash.xxh3_64_intdigest(rest)
        (folder / MANIFEST).write_bytes(first + rest)
        read_somehow(folder)
        os.truncate(folder / MANIFEST, 1 << 32)
        read_somehow(folder)

    capped(rounds)


def test_forged_shards(folder):
    (folder / MANIFEST).unlink()
    path, rng = shard_paths(folder)[0], random.Random(2)
    original = path.read_bytes()
    text = original[-24 - struct.unpack("<Q", original[-24:-16])[0] : -24]
    assert forge(original[: json.loads(text)["body"]], json.loads(text)) == original

    def rounds():
        for _ in range(2 * ROUNDS):
            footer = json.loads(text)
            body = bytearray(original[: footer["body"]])
            if rng.random() < 0.5:
                mutate(footer, rng)
            else:
                regions = [r[n : n + 2] for r in footer["regions"] for n in (0, 2, 4) if r[n + 1]]
                start, size = rng.choice(regions)
                word = rng.choice([0, 1, 33, 2**31, 2**62, 2**63, 2**64 - 1, rng.getrandbits(64)])
                struct.pack_into("<Q", body, start + rng.randrange(size) // 8 * 8, word)
            path.write_bytes(forge(body, footer))
            read_somehow(path)

    capped(rounds)
