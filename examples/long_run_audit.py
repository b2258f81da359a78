"""Kill a run of long_run.py, change its data, resume it on other ranks, and audit every document.

    python examples/long_run_audit.py run

The run starts on a mesh of 2 by 2 ranks. It then gains a corpus, loses a shard, and ends on 3 by 1.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import shardpipes as sp


def write_corpus(folder, shards):
    """Documents that count upwards, so that there is something to learn."""
    rng = np.random.default_rng(0)
    for shard in range(shards):
        documents = [
            {"id": f"{folder.name}/{shard}/{n}", "input_ids": (start + np.arange(size)) % 64}
            for n, (start, size) in enumerate(rng.integers(4, 40, (80, 2)))
        ]
        sp.write_paged(documents, folder, append=shard > 0, types={"input_ids": "ragged"})


def launch(run, ranks, *options):
    """Run one job, and return its exit code and the log of each (data, tensor) place."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    code = subprocess.call([*command, Path(__file__).with_name("long_run.py"), run, *options])
    logs = {}
    for path in run.glob("log-*.jsonl"):
        logs[tuple(path.stem.split("-")[1:])] = list(map(json.loads, path.read_text().splitlines()))
        path.unlink()
    return code, logs


def trained(logs, last_step=sys.maxsize):
    entries = [entry for (_, tensor), log in logs.items() if tensor == "0" for entry in log]
    return [name for e in entries if 0 < e.get("step", 0) <= last_step for name in e["documents"]]


def main(run):
    corpora = run / "corpora"
    write_corpus(corpora / "web", shards=4)
    write_corpus(corpora / "books", shards=2)
    code, first = launch(run, 4, "--tensor-parallel=2", "--kill-at=10")
    assert code, "the first job should have been killed"

    write_corpus(corpora / "code", shards=2)
    os.remove(sorted(corpora.glob("web/*.pages"))[1])
    code, second = launch(run, 3, "--batch-size=3", "--workers=1")
    assert not code

    # Steps after the last checkpoint died with the job, and their documents must come again.
    saved = second["0", "0"][0]["resumed"]
    before, after = trained(first, saved), trained(second)
    validated = [name for log in second.values() for name in log[-1]["documents"]]
    folders = corpora.iterdir()
    there = {d["id"] for f in folders for d in sp.list_shards(f / "*.pages").read_paged(["id"])}
    counts = Counter(before + after + validated)
    repeated, lost = sum(counts.values()) - len(counts), len(there - counts.keys())
    losses = first["0", "0"][1]["loss"], second["0", "0"][1]["loss"]
    print(f"resumed at step {saved}, with the loss {losses[1]:.2f}; it began at {losses[0]:.2f}")
    print(f"{len(before)} documents before, {len(after)} after, {len(validated)} in validation")
    print(f"{repeated} repeated, {lost} lost")
    assert saved == 8 and not repeated and not lost and set(after) <= there
    for data in "01":  # the parts of one model had equal batches
        ours, theirs = ([e.get("documents") for e in first[data, t][: saved + 1]] for t in "01")
        assert ours == theirs
    assert losses[1] < losses[0], "the model should have been restored too"


if __name__ == "__main__":
    main(Path(sys.argv[1]))
