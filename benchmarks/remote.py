"""The first and second epoch from object storage at 30 ms of latency, beside the peers."""

import json
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from . import command, machine, page_cache, race
from .contenders.remote import SERVER_PID
from .process import Process
from .rows import Contender, Row, Setting
from .workloads import Workload, workloads

LATENCY = 0.030
OURS, LOCAL = "shardpipes", "shardpipes, local files"

Rounds = dict[str, list[list[float]]]
"""By a setting's JSON, what `two_epochs` returned in each round."""


def contenders(workload: Workload, quick: bool) -> list[Contender]:
    def peer(name: str, store: str, *options: Setting) -> Contender:
        fixed = {"library": name.lower(), **({"decoder": "torchvision"} if workload.photos else {})}
        options = options[:1] if workload.photos else options  # decoding is the limit there
        return Contender(name, "remote.two_epochs", store, [fixed | each for each in options])

    def ours(name: str, store: str = "paged", **setting: Any) -> Contender:
        return Contender(name, "remote.two_epochs", store, [{"library": "shardpipes", **setting}])

    own = [ours(OURS), ours(f"{OURS}, 2 workers", workers=2), ours(LOCAL, local=True)]
    peers = [
        peer("Streaming", "mds", {"workers": 2}, {"workers": 4, "predownload": 1024}),
        peer("LitData", "litdata", {"workers": 2}, {"workers": 2, "max_pre_download": 8}),
        peer("WebDataset", "tar", {"workers": 2, "cached": True}, {"workers": 2, "cached": False}),
    ]
    return own if quick else own + peers


def launch(contender: Contender, setting: Setting, workload: Workload) -> Process:
    return Process("first", contender.job, workload, workload.folder / contender.store, setting)


def run(workload: Workload, field: list[Contender], count: int, rounds: Rounds) -> None:
    """Add `count` rounds, in each of which every setting of every contender has one turn."""
    lanes = [(each, setting) for each in field for setting in each.settings]
    with ExitStack() as stack:
        processes = [stack.enter_context(launch(*lane, workload)) for lane in lanes if count]
        for process in processes:
            process.wait()
        for number in range(count):
            turns = list(zip(lanes, processes, strict=True))
            for (each, setting), process in reversed(turns) if number % 2 else turns:
                rounds.setdefault(json.dumps(setting), []).append(rates := process.ask("call"))
                race.say(f"{workload.name}: {each.name} {setting}: {_rounded(rates)}")


def summary(field: list[Contender], rounds: Rounds) -> list[dict[str, Any]]:
    """Each contender at its best setting for each epoch."""

    def best(contender: Contender, epoch: int) -> tuple[float, list[float]]:
        tried = [rounds[key] for key in map(json.dumps, contender.settings) if key in rounds]
        rates = [[both[epoch] for both in turns] for turns in tried]
        return max((statistics.median(each), each) for each in rates)

    lines: list[dict[str, Any]] = [{"samples a second": each.name} for each in field]
    for epoch, title in enumerate(["first epoch", "second epoch"]):
        ours = best(field[0], epoch)[0]
        for line, contender in zip(lines, field, strict=True):
            median, rates = best(contender, epoch)
            line[title] = f"{median:,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"
            line[f"ours / this, {title.split()[0]}"] = ours / median
    for line, contender in zip(lines, field, strict=True):
        tried = [rounds[key] for key in map(json.dumps, contender.settings) if key in rounds]
        turns = max(tried, key=lambda turns: statistics.median(turn[0] for turn in turns))
        for place, who in enumerate(["client", "server"], 2):
            line[f"first epoch, {who}'s CPU µs"] = round(statistics.median(t[place] for t in turns))
    return lines


def _rounded(rates: list[float]) -> str:
    return " then ".join(f"{rate:,.0f}" for rate in rates[:2])


def serve(workload: Workload, stack: ExitStack) -> None:
    """Offer the workload's folders as a bucket, and point every S3 client at it."""
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    from support.servers import file_server

    root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    (root / "data").symlink_to(workload.folder)
    server = stack.enter_context(file_server(root))
    server.latency = LATENCY
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ[SERVER_PID] = str(os.getpid())
    os.environ.update(
        AWS_ENDPOINT_URL=server.url,
        S3_ENDPOINT_URL=server.url,
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
    )


def main() -> None:
    parser = command.parser("benchmarks.remote", __doc__)
    add = parser.add_argument
    add("--only", choices=["photos", "latents"])
    add("--peers", metavar="A,B", help="of Streaming, LitData and WebDataset; default: all")
    add("--rounds", type=int, default=3, help="default: 3; 0 only writes the data")
    add("--add", action="store_true", help="add these rounds to those of the last run")
    options = parser.parse_args()
    if not (options.photos or options.quick or options.only == "latents"):
        parser.error("give --photos DIR, or --quick")
    machine.pin()
    tables = {}
    for name in [options.only] if options.only else ["photos", "latents"]:
        workload = workloads(options.data, options.photos, options.quick)[name]
        field = contenders(workload, options.quick)
        if options.peers is not None:
            field = [c for c in field if c.name.startswith(OURS) or c.name in options.peers]
        race.prepare(Row(name, name, "first", field, []), workload)
        for each in field:
            page_cache.fill(workload.folder / each.store)
        saved = workload.folder / "remote-rounds.json"
        rounds = json.loads(saved.read_text()) if options.add and saved.exists() else {}
        with ExitStack() as stack:
            serve(workload, stack)
            run(workload, field, options.rounds, rounds)
        if rounds:
            saved.write_text(json.dumps(rounds))
            tables[f"{name}, {workload.count:,} samples"] = summary(field, rounds)
    if tables:
        command.publish("remote", tables, options)


if __name__ == "__main__":
    main()
