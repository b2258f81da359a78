"""From measurements to ratios, and from those to JSON, Markdown and a chart."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from .rows import ROWS, Row

Results = dict[str, Any]

_NOTES = """\
A ratio is the median of the ratios of each round, with their range. Memory is the peak of the
process tree beyond its imports, with the batches in flight and without the page cache; *in one
process* is the most of it that any process holds. *Serial* is the share of work that Amdahl's law
gives for the cores kept busy. *GIL* is the time for which the main process holds its GIL, as a
share of all CPU time. *Checked* loaders gave every sample of an epoch once, shuffled; for a recipe,
512 samples that show the traces of its operations."""


def save(results: Results, folder: Path) -> None:
    """Rows saved earlier are kept if they come from the same machine, versions and sizes."""
    path = folder / "results.json"
    earlier = json.loads(path.read_text()) if path.exists() else {}
    if all(earlier.get(key) == results[key] for key in ("machine", "quick")):
        results = {**results, "rows": earlier["rows"] | results["rows"]}
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({**results, "ratios": list(ratios(results))}, indent=1) + "\n")
    (folder / "results.md").write_text(markdown(results) + "\n")
    _chart(results, folder / "results.svg")


def _rows(results: Results, *modes: str) -> Iterator[tuple[Row, dict[str, Any]]]:
    for row in ROWS:
        if row.name in results["rows"] and row.mode in modes:
            yield row, results["rows"][row.name]["contenders"]


def ratios(results: Results) -> Iterator[dict[str, Any]]:
    """One for each comparison whose contenders all ran, against the rival with the best median."""
    for row, ran in _rows(results, "stream", "cold", "write"):
        for comparison in row.comparisons:
            if not ran.keys() >= {comparison.ours, *comparison.rivals}:
                continue
            rival = max(comparison.rivals, key=lambda name: median(ran[name]["rates"]))
            pairs = zip(ran[comparison.ours]["rates"], ran[rival]["rates"], strict=True)
            rounds = [ours / theirs for ours, theirs in pairs]
            yield {
                "row": row.name,
                "ours": comparison.ours,
                "rival": rival,
                "best_of": len(comparison.rivals),
                "median": median(rounds),
                "range": [min(rounds), max(rounds)],
            }


def table(head: Sequence[str], lines: Sequence[Sequence[object]]) -> str:
    rows = [head, ["---"] * len(head), *lines]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in rows)


def hardware(results: Results) -> str:
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    quick = " A quick run, on data too small to stand for real use." if results["quick"] else ""
    return (
        f"{machine['cores']} cores of {machine['cpu']}, {machine['memory_gib']} GiB, "
        f"{machine['system']}, Python {machine['python']}; {versions}.{quick}"
    )


def markdown(results: Results) -> str:
    parts = [hardware(results)]
    if lines := list(_summary(results)):
        parts.append(table(["Row", "Ours", "Against", "Measured", "Range"], lines))
    for row, ran in _rows(results, "stream", "cold", "write"):
        parts += [f"### {row.name}", _details(ran, results["machine"]["cores"])]
    if lines := list(_memory(results)):
        head = ["Row", "Ours", "Peak, MB", "After each epoch, MB"]
        parts += ["### Memory of the largest process", table(head, lines)]
    return "\n\n".join([*parts, _NOTES])


def _memory(results: Results) -> Iterator[list[str]]:
    for row, ran in _rows(results, "memory"):
        for name, result in ran.items():
            sizes = (result["process_peak_bytes"], *result["after_epochs"])
            peak, *ends = (f"{size / 1e6:.0f}" for size in sizes)
            yield [row.name, name, peak, ", ".join(ends)]


def _summary(results: Results) -> Iterator[list[str]]:
    for each in ratios(results):
        rival = each["rival"] + (f" (best of {each['best_of']})" if each["best_of"] > 1 else "")
        yield [each["row"], each["ours"], rival, f"{each['median']:.2f}x", _span(each["range"])]
    for row, ran in _rows(results, "first"):
        for name, result in ran.items():
            yield [
                row.name,
                name,
                "",
                f"{median(result['seconds']):.2f} s",
                _span(result["seconds"]),
            ]


def _span(values: Sequence[float]) -> str:
    return f"{min(values):.2f} to {max(values):.2f}"


def _details(ran: dict[str, Any], cores: int) -> str:
    def serial(busy: float) -> str:
        return f"{min(1, max(0, (cores / busy - 1) / max(1, cores - 1))):.0%}"

    columns = {
        "Samples/s": ("rates", lambda rates: f"{median(rates):,.0f}"),
        "CPU µs a sample": ("cpu_seconds_a_sample", lambda seconds: f"{seconds * 1e6:,.1f}"),
        "Memory, MB": ("peak_bytes", lambda size: f"{size / 1e6:,.0f}"),
        "In one process, MB": ("process_peak_bytes", lambda size: f"{size / 1e6:,.0f}"),
        "First batch, s": ("first_batch_seconds", "{:.2f}".format),
        "Cores busy": ("cores_busy", "{:.2f}".format),
        "Serial": ("cores_busy", serial),
        "GIL": ("gil_share", "{:.0%}".format),
        "Checked": ("checked", lambda _: "yes"),
        "Setting": ("setting", lambda setting: ", ".join(f"{k}={v}" for k, v in setting.items())),
    }
    used = {
        title: (key, show)
        for title, (key, show) in columns.items()
        if any(result.get(key) for result in ran.values())
    }
    lines = [
        [name, *(show(result[key]) if result.get(key) else "" for key, show in used.values())]
        for name, result in ran.items()
    ]
    return table(["Contender", *used], lines)


def _chart(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = list(_rows(results, "stream", "write"))
    if not rows:
        return
    heights = [len(ran) + 2 for _, ran in rows]
    figure = Figure(figsize=(8, 0.5 + 0.24 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(rows), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (row, ran) in zip(panels, rows, strict=True):
        rates = {name: median(result["rates"]) for name, result in ran.items()}
        names = sorted(rates, key=rates.__getitem__)
        colours = {
            each.name: "#0b6fb8" if each.ours else "#dddddd" if each.limit else "#8c8c8c"
            for each in row.contenders
        }
        bars = axes.barh(names, [rates[n] for n in names], color=[colours[n] for n in names])
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set_title(f"{row.name}, samples a second", loc="left", fontweight="bold")
        axes.margins(x=0.15, y=0.02)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure.savefig(path, metadata={"Date": None})
