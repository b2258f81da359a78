"""How long a trainer waits for its batches, when a step takes twice as long as making one."""

import signal
import sys
from statistics import median
from typing import Any

from . import command, machine, page_cache, race
from .process import Process
from .rows import PAGED, ROWS, WORKERS, Contender, Row
from .workloads import Workload, workloads

_ROWS = ["photos", "randaugment", "records", "latents", "volumes"]
_PEERS = ["FFCV", "DALI", "torchvision", "map-style, 2 workers"]
_TITLE = "Feeding a step that takes twice a batch's time at the loader's own top rate"


def measure(row: Row, workload: Workload, plan: race.Plan, names: list[str]) -> list[Any]:
    contenders = [each for each in row.contenders if each.name in names]
    race.prepare(Row(row.name, row.workload, row.mode, contenders, []), workload)
    settings = [race.best_setting(row, each, workload, plan)[0] for each in contenders]
    return [_line(row, *entry, workload, plan) for entry in zip(contenders, settings, strict=True)]


def _line(row: Row, who: Contender, setting: Any, workload: Workload, plan: race.Plan) -> Any:
    race.say(f"{row.name}: {who.name}")
    folder = workload.folder / str(who.store)
    with Process("stream", who.job, workload, folder, setting) as process:
        process.wait()
        page_cache.fill(folder)
        process.ask("start")
        process.ask("warm_up", 2 * plan.seconds)
        turns = [process.ask("turn", plan.seconds / 3) for _ in range(3)]
        rate = max(samples / seconds for samples, seconds in turns)
        step = 2 * workload.batch / rate
        rounds = process.ask("feed", step, plan.rounds, plan.seconds)
    waits = [100 * waited / elapsed for waited, _, elapsed in rounds]
    return {
        "Workload": row.name,
        "Loader": who.name,
        "Top rate, samples/s": round(rate),
        "Step, ms": 1e3 * step,
        "Waits, %": median(waits),
        "Range": f"{min(waits):.2f} to {max(waits):.2f}",
        "Steps run over, %": median(100 * over / elapsed for _, over, elapsed in rounds),
    }


def main() -> None:
    parser = command.parser("benchmarks.trainer", __doc__)
    parser.add_argument("--only", default=",".join(_ROWS), metavar="ROW,...")
    parser.add_argument("--loaders", nargs="+", metavar="NAME", help="default: ours and some peers")
    parser.add_argument("--rounds", type=int, default=3, metavar="N")
    parser.add_argument("--seconds", type=float, default=1, help="the least that a round takes")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that contenders are ended, too
    machine.pin()
    names = options.loaders or [PAGED, WORKERS, *([] if options.quick else _PEERS)]
    plan = race.Plan(options.rounds, options.seconds, False, False, race.memo_in(options.data))
    loads, rows = workloads(options.data, options.photos, options.quick), {r.name: r for r in ROWS}
    lines = []
    for name in options.only.split(","):
        lines += measure(rows[name], loads[rows[name].workload], plan, names)
    command.publish("trainer", {_TITLE: lines}, options)


if __name__ == "__main__":
    main()
