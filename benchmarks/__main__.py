"""Run shardpipes beside its peers, and write a table, a chart and JSON."""

import argparse
import signal
import sys
import time
from dataclasses import replace

from . import command, machine, race, report
from .isolated import ContenderError
from .robot import POLICIES
from .rows import MAP_STYLE, ROWS, Row
from .workloads import RECIPE_BATCHES, workloads


def parse() -> argparse.Namespace:
    parser = command.parser("benchmarks", __doc__)
    add = parser.add_argument
    add("--only", metavar="ROW,...", help=f"rows or prefixes: {' '.join(r.name for r in ROWS)}")
    add("--peers", metavar="A,B", help="only these of the peers, such as FFCV,DALI")
    add("--rounds", type=int, metavar="N", help="default: 3, or 1 with --quick")
    add("--seconds", type=float, help="of a loader's turn; default: 2, or 0.5 if quick or tuning")
    add("--prepare", action="store_true", help="only write the datasets")
    add("--no-check", action="store_true", help="skip the check that epochs hold the right samples")
    add(
        "--tune",
        nargs="?",
        const="",
        metavar="TEXT",
        help="only our contenders (with TEXT in their names) and baselines; prints, saves nothing",
    )
    options = parser.parse_args()
    options.rows = ROWS
    if options.only:
        prefixes = tuple(options.only.split(","))
        options.rows = [row for row in ROWS if row.name.startswith(prefixes)]
        for prefix in prefixes:
            if not any(row.name.startswith(prefix) for row in ROWS):
                parser.error(f"there is no row {prefix!r}; --help lists them")
    needs_photos = any(
        row.workload in ("photos", "clips", *RECIPE_BATCHES, *POLICIES) for row in options.rows
    )
    if needs_photos and not (options.photos or options.quick):
        parser.error("give --photos DIR, or --quick")
    missing = [name for name in machine.PEERS if name not in machine.describe()["versions"]]
    if missing and not options.quick and options.tune is None and not options.peers:
        parser.error(f"{missing} are missing: install benchmarks/requirements-peers.txt")
    return options


def narrowed(row: Row, options: argparse.Namespace) -> Row:
    contenders = row.contenders
    if options.tune is not None:
        contenders = [
            each
            for each in contenders
            if (options.tune in each.name if each.ours else each.limit or each.name == MAP_STYLE)
        ]
    if options.peers:
        contenders = [c for c in contenders if not c.needs_peers or c.name in options.peers]
    if options.quick:
        contenders = [
            replace(each, settings=each.settings[:1]) for each in contenders if not each.needs_peers
        ]
    return replace(row, contenders=contenders)


def main() -> int:
    options = parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that contenders are ended, too
    machine.pin()
    described = machine.describe()
    data, tuning = options.data, options.tune is not None
    plan = race.Plan(
        rounds=options.rounds or (1 if options.quick else 3),
        seconds=options.seconds or (0.5 if options.quick or tuning else 2),
        check=not (options.no_check or tuning),
        gil=not (options.quick or tuning),
        memo=race.memo_in(data),
    )
    loads = workloads(data, options.photos, options.quick)
    results = {"machine": described, "quick": options.quick, "rows": {}}
    failed = []
    rows = [narrowed(row, options) for row in options.rows]
    for row in (row for row in rows if row.contenders):
        start = time.perf_counter()
        try:
            if options.prepare:
                race.prepare(row, loads[row.workload])
                continue
            results["rows"][row.name] = race.run(row, loads[row.workload], plan)
        except ContenderError as error:
            race.say(f"{row.name} failed:\n{error}")
            failed.append(row.name)
            continue
        race.say(f"{row.name}: took {time.perf_counter() - start:.0f} s")
        if not tuning:
            report.save(results, options.out)
    if results["rows"]:
        print(report.markdown(results))
    if failed:
        race.say(f"These rows failed: {', '.join(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
