"""Running one row: its data, its peers' settings, the check, and the interleaved rounds."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from . import machine, page_cache
from .process import Process
from .rows import STORES, Contender, Row, Setting
from .workloads import Sounds, Workload

Result = dict[str, Any]

# Writing is timed on part of a workload, large enough that starting workers counts for little.
_WRITTEN_SHARE = {"write-encoded": 4, "write-records": 2}
_MEMORY_EPOCHS = 3  # for each round


@dataclass(frozen=True)
class Plan:
    rounds: int
    seconds: float
    """The length of a loader's turn."""
    check: bool
    gil: bool
    memo: Path
    """What has been found out about the peers, on this machine and with these versions."""


def memo_in(data: Path) -> Path:
    return data / f"peers-{xxhash.xxh32_hexdigest(json.dumps(machine.describe()).encode())}.json"


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def prepare(row: Row, workload: Workload) -> None:
    """Write the folders that the row reads, unless they are there."""
    for store in _stores(row, workload):
        folder = workload.folder / store
        if not folder.exists():
            say(f"{row.name}: writing {store}")
            job, setting = STORES[store]
            unfinished = folder.with_suffix(".unfinished")
            with Process("write", job, workload, unfinished, setting) as process:
                process.wait()
                process.ask("write")
            unfinished.rename(folder)


def _stores(row: Row, workload: Workload) -> list[str]:
    if isinstance(workload, Sounds):
        return ["flac", "tar-flac"]
    source = ["npy"] if workload.arrays else ["videos"] * (workload.recipe == "clip")
    source += ["videos-encoded"] * (row.name == "clips-stored")
    return list(dict.fromkeys(source + [each.store for each in row.contenders if each.store]))


def run(row: Row, workload: Workload, plan: Plan) -> Result:
    prepare(row, workload)
    entries = [(each, *best_setting(row, each, workload, plan)) for each in row.contenders]
    checks = [plan.check and check(row, each, best, workload, plan) for each, best, _ in entries]
    say(f"{row.name}: {plan.rounds} rounds of {len(entries)} contenders")
    results = race(row, [(each, best) for each, best, _ in entries], workload, plan)
    return {
        "samples": _sized(row, workload).count,
        "batch": workload.batch,
        "seconds_a_turn": plan.seconds if row.mode == "stream" else None,
        "contenders": {
            each.name: {"setting": best, "search": search, "checked": checked, **result}
            for (each, best, search), checked, result in zip(entries, checks, results, strict=True)
        },
    }


def best_setting(
    row: Row, contender: Contender, workload: Workload, plan: Plan
) -> tuple[Setting, list[Result]]:
    """The fastest of a contender's settings, and the speed of each."""
    if len(contender.settings) == 1:
        return contender.settings[0], []

    def search() -> list[Result]:
        say(f"{row.name}: trying {len(contender.settings)} settings of {contender.name}")
        rounds = 3 if row.mode == "stream" else 1
        brief = replace(plan, rounds=rounds, seconds=plan.seconds / 3, gil=False)
        results = race(row, [(contender, each) for each in contender.settings], workload, brief)
        return [
            {"setting": setting, "rate": statistics.median(result["rates"])}
            for setting, result in zip(contender.settings, results, strict=True)
        ]

    found = _remembered(plan, ["search", row.name, workload.folder.name], contender, search)
    return max(found, key=lambda each: each["rate"])["setting"], found


def check(row: Row, contender: Contender, setting: Setting, workload: Workload, plan: Plan) -> bool:
    """Raise unless a loader's epoch is the workload. False for what is not a loader."""
    if row.mode != "stream" or contender.limit:
        return False

    def one_epoch() -> bool:
        say(f"{row.name}: checking {contender.name}")
        with _launch(row, contender, setting, workload) as process:
            process.wait()
            process.ask("check")
        return True

    key = ["check", row.name, workload.folder.name, setting]
    return _remembered(plan, key, contender, one_epoch)


def _remembered(plan: Plan, key: list[Any], contender: Contender, find: Callable[[], Any]) -> Any:
    """Our own code changes without a new version, so nothing about it is remembered."""
    if contender.ours:
        return find()
    name = json.dumps([*key, contender.name, contender.settings])
    memo = json.loads(plan.memo.read_text()) if plan.memo.exists() else {}
    if name not in memo:
        memo[name] = find()
        plan.memo.write_text(json.dumps(memo, indent=1))
    return memo[name]


def race(
    row: Row, entries: list[tuple[Contender, Setting]], workload: Workload, plan: Plan
) -> list[Result]:
    with _lanes(row, entries, workload) as lanes, _busy_processes(row.busy):
        for lane in lanes:
            lane.warm_up(plan.seconds)
        for number in range(plan.rounds * (_MEMORY_EPOCHS if row.mode == "memory" else 1)):
            # Alternating the direction cancels a steady drift in the machine's speed.
            for lane in lanes[:: -1 if number % 2 else 1]:
                lane.turn(plan.seconds)
        profiled = plan.gil and row.mode == "stream"
        return [
            lane.result(gil=profiled and contender.ours)
            for lane, (contender, _) in zip(lanes, entries, strict=True)
        ]


@contextmanager
def _busy_processes(count: int) -> Iterator[None]:
    """Each wants a core for itself, and ends with this process."""
    code = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", code]))
            stack.callback(process.kill)
        yield


class _Lane:
    """The measurements of one process."""

    def __init__(self, process: Process, mode: str, source: Path) -> None:
        process.wait()
        self.process, self.mode, self.source = process, mode, source
        self.imports = sum(process.memory())
        self.peak = self.process_peak = 0
        self.first_batch: float | None = None
        self.turns: list[tuple[int, float, float]] = []
        self.after_turns: list[int] = []

    def warm_up(self, seconds: float) -> None:
        """Memory is watched here and between turns, since looking at it slows the process."""
        self._fill_cache()
        self.first_batch = self.process.ask("start")
        if self.mode == "stream":
            self.process.ask("warm_up", seconds, meanwhile=self._look_at_memory)

    def turn(self, seconds: float) -> None:
        self._fill_cache()
        before = self.process.cpu_seconds()
        watch = self._look_at_memory if self.mode == "memory" else None
        samples, elapsed = self.process.ask("turn", seconds, meanwhile=watch)
        self.turns.append((samples, elapsed, self.process.cpu_seconds() - before))
        self.after_turns.append(self._look_at_memory())

    def _fill_cache(self) -> None:
        """Before every turn, since the others' files may have pushed these out."""
        if self.mode != "cold":
            page_cache.fill(self.source)

    def _look_at_memory(self) -> int:
        """The memory of the largest process."""
        main, *workers = self.process.memory() or [0]
        sizes = [main - self.imports, *workers]
        self.peak, self.process_peak = max(self.peak, sum(sizes)), max(self.process_peak, *sizes)
        return max(sizes)

    def result(self, gil: bool) -> Result:
        samples, elapsed, cpu = map(sum, zip(*self.turns, strict=True))
        if self.mode == "first":
            return {"seconds": [seconds for _, seconds, _ in self.turns]}
        if self.mode == "memory":
            return {"process_peak_bytes": self.process_peak, "after_epochs": self.after_turns}
        result = {
            "rates": [count / seconds for count, seconds, _ in self.turns],
            "cpu_seconds_a_sample": cpu / samples,
        }
        if self.mode == "stream":
            result["first_batch_seconds"] = self.first_batch
            result["peak_bytes"] = self.peak
            result["process_peak_bytes"] = self.process_peak
            result["cores_busy"] = cpu / elapsed
        if gil and (held := self.process.gil_held(2)) is not None:
            result["gil_share"] = held / result["cores_busy"]
        return result


@contextmanager
def _lanes(
    row: Row, entries: list[tuple[Contender, Setting]], workload: Workload
) -> Iterator[list[_Lane]]:
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, workload.folder / "written", ignore_errors=True)
        processes = [stack.enter_context(_launch(row, *entry, workload)) for entry in entries]
        yield [
            _Lane(process, row.mode, workload.folder / (contender.store or "npy"))
            for process, (contender, _) in zip(processes, entries, strict=True)
        ]


def _launch(row: Row, contender: Contender, setting: Setting, workload: Workload) -> Process:
    folder = workload.folder / (contender.store or "written")
    return Process(row.mode, contender.job, _sized(row, workload), folder, setting)


def _sized(row: Row, workload: Workload) -> Workload:
    return replace(workload, count=workload.count // _WRITTEN_SHARE.get(row.name, 1))
