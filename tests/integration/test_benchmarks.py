"""The benchmark harness: that it catches wrong samples, computes its ratios rightly, and runs."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import shardpipes as sp

ROOT = Path(__file__).parents[2]
pytest.importorskip("psutil")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the harness reads /proc")
sys.path.append(str(ROOT))

from benchmarks import report, rows  # noqa: E402
from benchmarks.contenders import ours, plain  # noqa: E402
from benchmarks.isolated import isolated  # noqa: E402
from benchmarks.verify import WrongSamplesError, verify  # noqa: E402
from benchmarks.workloads import CROP, VIEWS, Workload, workloads  # noqa: E402


@pytest.fixture
def records(tmp_path):
    fields = {"image": ("uint8", (4, 4)), "label": ("int64", ())}
    workload = Workload("records", 100, 8, fields, folder=tmp_path)
    (tmp_path / "npy").mkdir()
    plain.write_npy(workload, tmp_path / "npy")
    return workload


def batch_of(workload, order):
    return {name: array[order] for name, array in workload.mapped.items()}


SHUFFLED = np.random.default_rng(0).permutation(100)


def test_the_check_passes_a_shuffled_epoch(records):
    verify(records, [batch_of(records, part) for part in np.array_split(SHUFFLED, 13)])


@pytest.mark.parametrize(
    "order",
    [SHUFFLED[1:], [*SHUFFLED, 0], [*SHUFFLED[1:], SHUFFLED[1]], np.arange(100)],
    ids=["lost", "extra", "repeated", "unshuffled"],
)
def test_the_check_refuses_a_wrong_epoch(records, order):
    with pytest.raises(WrongSamplesError):
        verify(records, [batch_of(records, order)])


def test_the_check_sees_one_changed_bit(records):
    batch = batch_of(records, SHUFFLED)
    batch["image"][50, 3, 3] ^= 1
    with pytest.raises(WrongSamplesError, match="99 of the 100"):
        verify(records, [batch])


def test_the_check_matches_crops_to_their_photos(tmp_path):
    photos = workloads(tmp_path, None, quick=True)["photos"]
    labels = np.random.default_rng(0).permutation(photos.count)
    crops = np.array([Image.open(path).crop((0, 0, CROP, CROP)) for path in photos.photos])
    images = crops[labels % len(crops)]
    verify(photos, [{"image": images, "label": labels}])
    for wrong in (images[..., ::-1], images[::-1], images[:, 1:]):
        with pytest.raises(WrongSamplesError):
            verify(photos, [{"image": wrong, "label": labels}])


@pytest.mark.parametrize("recipe", ["randaugment", "timm", "simclr"])
def test_the_check_sees_whether_a_recipe_was_applied(tmp_path, monkeypatch, recipe):
    workload = replace(workloads(tmp_path, None, quick=True)[recipe], count=128)
    ours.write(workload, tmp_path / "paged")
    verify(workload, ours.load(workload, tmp_path / "paged", reader="paged")())
    crop = ours.RECIPES["crop"]
    monkeypatch.setitem(ours.RECIPES, recipe, sp.Views(a=[crop] * 2) if recipe in VIEWS else crop)
    with pytest.raises(WrongSamplesError, match="of the images are"):
        verify(workload, ours.load(workload, tmp_path / "paged", reader="paged")())


def test_comparisons_name_contenders_of_their_row():
    for row in rows.ROWS:
        names = [each.name for each in row.contenders]
        assert len(set(names)) == len(names)
        assert all({each.ours, *each.rivals} <= set(names) for each in row.comparisons)


def results_of(row, rates):
    machine = {"cpu": "", "cores": 2, "memory_gib": 1, "system": "", "python": "", "versions": {}}
    contenders = {name: {"rates": each} for name, each in rates.items()}
    return {"machine": machine, "quick": False, "rows": {row: {"contenders": contenders}}}


def test_a_ratio_is_the_median_of_rounds_against_the_fastest_rival():
    rates = {rows.PAGED: [10, 20, 90], "FFCV": [1, 1, 1], "Streaming": [20, 4, 30]}
    results = results_of("write-records", rates | {"LitData": [99, 2, 2]})
    (ratio,) = report.ratios(results)
    assert (ratio["rival"], ratio["median"], ratio["range"]) == ("Streaming", 3, [0.5, 5])
    assert not list(report.ratios(results_of("write-records", rates)))


def test_results_merge_only_with_those_of_the_same_machine(tmp_path):
    pytest.importorskip("matplotlib")

    def saved_after(row, cpu):
        results = results_of(row, {rows.PAGED: [1], rows.READ: [2]})
        results["machine"]["cpu"] = cpu
        report.save(results, tmp_path)
        return list(json.loads((tmp_path / "results.json").read_text())["rows"])

    assert saved_after("cold-records", "a") == ["cold-records"]
    assert saved_after("cold-latents", "a") == ["cold-records", "cold-latents"]
    assert (tmp_path / "results.md").read_text().count("| 0.50x | 0.50 to 0.50 |\n") == 2
    assert saved_after("cold-volumes", "b") == ["cold-volumes"]


def run_quickly(module, folder, *arguments):
    options = ["--quick", "--data", folder / "data", "--out", folder / "out", *arguments]
    subprocess.run([sys.executable, "-m", module, *options], cwd=ROOT, check=True)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_quick_run_measures_and_checks(tmp_path):
    pytest.importorskip("matplotlib")
    names = ["photos", "randaugment", "dino", "pixels", "records", "write-records", "first-records"]
    run_quickly("benchmarks", tmp_path, "--only", ",".join(names))
    text = (tmp_path / "out/results.json").read_text()
    results = json.loads(text)
    assert list(results["rows"]) == names
    for name in (rows.PAGED, rows.WORKERS, rows.TAR, rows.MAP_STYLE):
        measured = results["rows"]["records"]["contenders"][name]
        assert measured["checked"] and measured["rates"][0] > 0 < measured["cpu_seconds_a_sample"]
    assert [each["rival"] for each in results["ratios"]] == [rows.MAP_STYLE]
    assert str(tmp_path) not in text
    assert "fancy index" in (tmp_path / "out/results.svg").read_text()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "name",
    [
        "changes",
        "choosing",
        "derived",
        "growth",
        "hub",
        "resume",
        "inputs",
        "jobs",
        "mixing",
        "packing",
        "scale",
    ],
)
def test_the_small_benchmarks_run(tmp_path, name):
    run_quickly(f"benchmarks.{name}", tmp_path)
    tables = json.loads((tmp_path / f"out/{name}.json").read_text())["tables"]
    assert tables and all(tables.values())
    assert "failed" not in json.dumps(tables)


@pytest.mark.slow
def test_the_video_benchmarks_run(tmp_path):
    pytest.importorskip("matplotlib")
    run_quickly("benchmarks", tmp_path, "--only", "clips")
    results = json.loads((tmp_path / "out/results.json").read_text())["rows"]
    assert all(results[n]["contenders"][rows.PAGED]["checked"] for n in ("clips", "clips-stored"))
    run_quickly("benchmarks.video_quality", tmp_path)
    assert "`Video(256)`" in (tmp_path / "out/video_quality.md").read_text()


@pytest.mark.slow
def test_the_accuracy_benchmark_runs(tmp_path):
    pytest.importorskip("torchvision")
    run_quickly("benchmarks.accuracy", tmp_path)
    assert len(json.loads((tmp_path / "out/accuracy.json").read_text())["tables"]["Accuracy"]) == 4


@pytest.mark.slow
def test_the_gpu_benchmark_runs_on_the_host(tmp_path):
    sizes = ["--volumes=20", "--side=32", "--rounds=1"]
    command = [sys.executable, "-m", "benchmarks.gds", tmp_path, "--device=cpu", *sizes]
    told = subprocess.check_output(command, cwd=ROOT, text=True)
    assert told.count("with a step of") == 2 and told.count("read_npy_gds ") == 2


def test_an_isolated_result_may_be_larger_than_the_buffer_of_a_pipe():
    assert isolated(lambda: bytes(1 << 20)) == bytes(1 << 20)


@pytest.mark.fuse
def test_the_benchmark_of_mounts_runs(tmp_path):
    run_quickly("benchmarks.mounts", tmp_path, "--rounds", "1")
    calls, *photos = json.loads((tmp_path / "out/mounts.json").read_text())["tables"].values()
    assert 0 < calls[0]["On a disk"] < 4 and 0 < calls[0]["With direct_io"] < 4
    assert [line["Samples a second"] > 0 for table in photos for line in table] == [True] * 6
