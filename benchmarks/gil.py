"""The share of decoding's work that holds the GIL, which bounds what threads can gain.

python benchmarks/gil.py FOLDER_OF_PHOTOS

Two py-spy processes sample one busy child at the same rate, without stopping it. One counts the
threads that are working, the other those that also hold the GIL. Two loads whose shares are known
check the method. It needs py-spy, the right to trace a child, and an idle machine.
"""

import argparse
import hashlib
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import shardpipes as sp
from shardpipes.codecs import is_image


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.thread_time()
    for _ in range(50):
        work()
    return time.thread_time() - start


def known(share: float) -> None:
    """Hold the GIL for `share` of the CPU time: hashing a large buffer frees it."""
    data = bytes(1 << 21)
    ratio = cpu_seconds(lambda: hashlib.sha256(data)) / cpu_seconds(lambda: sum(range(50_000)))
    count = round(50_000 * ratio * share / (1 - share))
    print(flush=True)
    while True:  # It reads no clock, since a busy machine would suspend it just there.
        hashlib.sha256(data)
        sum(range(count))


def crop_and_flip(folder: str) -> None:
    crop = sp.RandomResizedCrop(224, flip=True)
    pipe = sp.list_shards(folder).read_paged().repeat().shuffle(1000)
    for number, _ in enumerate(pipe.decode({"image": crop}, threads=2).batch(256)):
        if number == 1:
            print(flush=True)


def held(call: str, seconds: int, folder: Path) -> float:
    code = f"import runpy; globals().update(runpy.run_path({__file__!r})); {call}"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout is not None
            child.stdout.readline()
            record = f"py-spy record -p {child.pid} -d {seconds} -r 150 -f raw --nonblocking"
            files = {folder / "held.txt": ["--gil"], folder / "working.txt": []}
            spies = [
                subprocess.Popen(
                    [*record.split(), "-o", str(file), *flags], stdout=subprocess.DEVNULL
                )
                for file, flags in files.items()
            ]
            if any([spy.wait() for spy in spies]):  # noqa: C419
                raise SystemExit("py-spy failed")
        finally:
            child.kill()
    with_gil, working = (
        sum(int(line.rpartition(" ")[2]) for line in file.read_text().splitlines())
        for file in files
    )
    return with_gil / working


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=int, default=10, help="to sample each load")
    options = parser.parse_args()
    paths = sorted(p for p in options.folder.rglob("*.*") if is_image(p.name))
    with tempfile.TemporaryDirectory() as temporary:
        photos = [{"image": path.read_bytes()} for path in itertools.islice(paths, 250)]
        sp.write_paged(photos, f"{temporary}/data", encode={"image": sp.Jpeg(90, 500)})
        for name, call in [
            ("A load of 10%", "known(0.1)"),
            ("A load of 50%", "known(0.5)"),
            ("Crop and flip on two threads", f"crop_and_flip({temporary + '/data'!r})"),
        ]:
            print(f"{name}: {held(call, options.seconds, Path(temporary)):.1%}", flush=True)


if __name__ == "__main__":
    main()
