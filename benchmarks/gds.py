"""Every route to the GPU, alone and beside a model step: python -m benchmarks.gds FOLDER"""

import argparse
import tempfile
from pathlib import Path

import torch

import shardpipes as sp
from shardpipes.cli.report import print_table
from shardpipes.device.streams import started
from shardpipes.diagnosis.gpu import GpuTrial, table

from . import page_cache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="on the storage to be measured")
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--volumes", type=int, default=256)
    parser.add_argument("--side", type=int, default=128)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    on_gpu = args.device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        trial = GpuTrial(Path(scratch), started(args.device), args.volumes, args.side, args.batch)
        trial.measure(page_cache.fill, 1)  # starts cuFile, and fills the allocators
        for cache, prepare in (("cold", page_cache.drop), ("warm", page_cache.fill)):
            print(f"{cache} page cache")
            print_table(table(trial.measure(prepare, args.rounds)))
        if drive := trial.drive_bytes_a_second():
            print(f"a plain direct read: {drive / 1e9:.2f} GB/s")
    print(torch.cuda.get_device_name(args.device) if on_gpu else "host buffers")
    print(sp.gds_status())


if __name__ == "__main__":
    main()
