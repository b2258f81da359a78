"""The command line as a whole, and the commands that only look."""

import contextlib
import json
import os
import pty
import re
import resource
import shutil
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.cli import column, files, main, photos, run
from support.internals import set_limits

import shardpipes as sp
from shardpipes.recipes import imagenet


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


COMMANDS = ["demo", "convert", "info", "preview", "verify", "repair", "index", "cache", "doctor"]


def test_help_and_version():
    assert re.fullmatch(r"shardpipes \d+\.\d+\S*\n", run("--version").out)
    assert all(name in run("", 2).err for name in COMMANDS)
    for name in COMMANDS:
        assert f"usage: shardpipes {name}" in run(f"{name} --help").out


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("frobnicate", 2, "invalid choice"),
        ("info nothing", 2, "no file matches"),
        ("info photos/cat/0.jpg", 1, "is not a paged, npy, tar, MDS, beton, Parquet or Arrow file"),
        ("info labels.xlsx", 2, "export it as CSV"),
        ("info photos photos", 2, "must be the only source"),
        ("verify photos/cat", 2, "not a paged dataset"),
        ("convert photos out --part 2/2", 2, "from 0 to N-1"),
        ("convert photos out --quality 101", 2, "1 to 100"),
        ("convert photos out --shard-bytes lots", 2, "such as 500000, 64M"),
        ("convert photos out --overwrite --append", 2, "not allowed with"),
        ("convert photos out --to tar --append", 2, "for paged output"),
        ("convert photos out --fields colour", 2, "no field 'colour'"),
        ("convert photos out --classes nothing.txt", 1, "nothing.txt: No such file"),
        ("convert photos out --storage-option a={", 2, "not valid JSON"),
        ("convert photos photos/out", 2, "lies among the input"),
        ("preview photos -o sheet.gif", 2, "ends in .png"),
        ("preview photos --recipe imagnet", 2, "cifar, coco"),
        ("preview photos --recipe imagenet", 2, "convert these images first"),
        ("preview data --recipe imagenet --recipe-option p=1", 2, "unexpected keyword"),
        ("preview photos --recipe imagenet --crop", 2, "chooses its own"),
        ("preview photos -o nowhere/a.png", 1, "No such file"),
        ("demo --images nothing", 2, "not a folder with images"),
    ],
)
def test_mistakes(command, code, message):
    photos(each=1)
    assert message in run(command, code).err
    assert os.listdir() == ["photos"]


def test_a_closed_pipe_is_silent():
    photos(each=1)
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "shardpipes", "info", "photos"]
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=120)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")


def test_progress_shows_only_on_a_terminal():
    photos()
    assert run("convert photos quiet").err == ""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with open(terminal, "w") as stream, contextlib.redirect_stderr(stream):
        assert main(["convert", "photos", "loud"]) == 0
        assert b"writing" in os.read(screen, 4096)
    os.close(screen)


def test_a_lost_manifest_is_rebuilt():
    photos()
    run("convert photos data --shard-bytes 12K")
    whole = files("data")
    assert "OK: 12 samples" in run("verify data").out
    Path("data/paged-manifest.json").unlink()
    for command in ("info", "verify"):
        assert "shardpipes repair" in run(f"{command} data", 1).out
    assert "Rebuilt the manifest" in run("repair data").out
    assert files("data") == whole
    assert "needs no repair" in run("repair data").out


def test_an_unfinished_dataset_says_how_to_go_on():
    photos()
    run("convert photos data --shard-bytes 12K --part 0/2")
    facts = json.loads(run("info data --json", 1).out)
    assert not facts["finished"] and 0 < facts["samples"] < 12
    assert "repeat the command" in run("verify data", 1).out
    assert "unfinished" in run("repair data", 2).err
    assert "unfinished" in run("preview data", 1).err
    assert "--overwrite" in run("convert photos data --jpeg", 2).err
    run("convert photos data --shard-bytes 12K")
    assert json.loads(run("info data --json").out)["samples"] == 12


def test_damage_is_named_and_the_rest_is_salvaged():
    images = [path.read_bytes() for path in photos()]
    run("convert photos data --shard-bytes 12K")
    first, second, *_ = sorted(Path("data").glob("*.pages"))
    data = bytearray(first.read_bytes())
    data[data.index(images[0]) + 700] ^= 1
    first.write_bytes(data)
    second.unlink()

    assert f"{second.name}, which is missing" in run("info data", 1).out
    told = run("verify data", 1).out
    assert f"{first.name}: page" in told and "lost samples: 0" in told and "--salvage" in told
    problems = json.loads(run("verify data --json", 1).out)["problems"]
    lost = {n for problem in problems for span in problem["samples"] for n in range(*span)}
    run("repair data", 1)
    before = files("data")
    assert f"Saved {12 - len(lost)} samples of 12" in run("repair data --salvage good").out
    assert column("good", "image") == [i for n, i in enumerate(images) if n not in lost]
    assert files("good")["paged-classes.txt"] == b"cat\ndog\neel\n"
    assert "needs a new folder" in run("repair data --salvage data", 2).err
    assert files("data") == before
    run("verify good")


def test_info_on_other_formats():
    np.save("x.npy", np.zeros((7, 2, 3), np.float16))
    facts = json.loads(run("info x.npy --json").out)
    assert (facts["format"], facts["samples"]) == ("npy", 7)
    assert facts["fields"][0]["description"] == "float16 (2, 3)"
    packed = Path(__file__).parents[1] / "peer_files" / "wds_gz" / "shard-000.tar.gz"
    assert re.search(r"samples +unknown: .* is compressed", run(f"info '{packed}'").out)


def test_index_goes_on_after_a_bad_tar():
    sp.write_tar([{"cls": n} for n in range(6)], "tars", shard_bytes=2048)
    indexes = {path: path.read_bytes() for path in sorted(Path("tars").glob("*.idx"))}
    for path in indexes:
        path.unlink()
    os.truncate("tars/shard-000000.tar", 1000)
    result = run("index tars", 1)
    assert "shard-000000.tar" in result.err and "Indexed 2 of 3 files: 4 samples" in result.out
    first, *others = indexes
    assert not first.exists() and all(path.read_bytes() == indexes[path] for path in others)


def tiles(path):
    """The channel that dominates each 64-pixel tile of a sheet's first row."""
    sheet = np.asarray(Image.open(path), float)
    return [sheet[30:70, x : x + 64].mean((0, 1)).argmax() for x in range(8, sheet.shape[1], 72)]


def test_preview_spreads_over_the_dataset():
    photos()
    run("convert photos data")
    run("preview data -n 3 --size 64")
    run("preview photos -n 3 --size 64 --crop -o crops.png")
    assert tiles("preview.png") == tiles("crops.png") == [0, 1, 2]


def test_preview_draws_each_view_of_a_recipe():
    photos()
    run("convert photos data")
    assert (
        "20 images"
        in run("preview data -n 2 --recipe self_supervised --recipe-option views=dino").out
    )
    run("preview data -n 1 --size 64 --recipe imagenet --recipe-option size=64")
    image = imagenet.train("data", 1, size=64).peek()["image"][0]
    assert np.array_equal(np.asarray(Image.open("preview.png"))[8:72, 8:72], image.movedim(0, -1))


def test_preview_draws_masks_and_boxes_where_they_are(monkeypatch):
    mask = np.zeros((1, 32, 32), np.uint8)
    mask[0, :8, 16:] = 1
    image, boxes = np.zeros((3, 32, 32), np.uint8), np.array([[2.0, 16, 12, 28]])
    for fields in ({"label": mask[0], "boxes": boxes}, {"target": {"masks": mask, "boxes": boxes}}):
        pipe = sp.from_iterable([{"image": image, **fields}]).batch(1)
        monkeypatch.setattr(imagenet, "train", lambda source, size, pipe=pipe: pipe)
        run("preview data --size 64 --recipe imagenet")
        drawn = np.asarray(Image.open("preview.png"))[8:72, 8:72].any(-1)
        assert drawn[:16, 32:].all() and drawn[:32].sum() == 16 * 32
        assert drawn[32, 4:25].all() and drawn[32:57, 24].all() and not drawn[36:52, 8:20].any()


def test_preview_marks_a_bad_image():
    photos(each=1)[1].write_bytes(b"<html>")
    assert "dog/0.jpg" in run("preview photos --size 64", 1).err
    assert tiles("preview.png") == [0, 0, 2]


@pytest.fixture
def quick_trials(monkeypatch):
    set_limits(monkeypatch, doctor_crop_seconds=0.01, doctor_read_seconds=0.01)
    monkeypatch.setattr(sys, "executable", shutil.which("false"))  # a GDS trial takes seconds


def test_doctor(monkeypatch, quick_trials):
    monkeypatch.setattr(resource, "getrlimit", lambda which: (100, 200))
    told, status = run("doctor").out, sp.gds_status()
    assert f"{status.path}: {status.reason}".strip() in told and "ulimit -n" in told
    facts = json.loads(run("doctor --json").out)
    assert facts["cores"] >= 1 and facts["crops_a_second"] > 0 and facts["open_files"] == 100


def test_doctor_says_how_files_will_be_read(monkeypatch, mapped, quick_trials):
    assert "there is no file or folder" in run("doctor photos", 2).err
    assert "not measured" in run("doctor .").out
    photos()
    assert "mapped: SHARDPIPES_ACCESS=map" in run("doctor photos").out
    monkeypatch.setenv("SHARDPIPES_ACCESS", "read")
    found = json.loads(run("doctor photos --json").out)["files"]
    assert found["access"] == "read" and found["file"].endswith(".jpg") and found["bytes_a_second"]


def accuracies(command):
    return [int(found) for found in re.findall(r"accuracy +(\d+)%", run(command).out)]


@pytest.mark.slow
def test_demo_learns():
    untrained, *_, last = accuracies("demo")
    assert untrained < 40 and last > 90
    assert os.listdir() == []


def test_demo_learns_class_folders():
    photos(each=5)
    untrained, last = accuracies("demo --images photos --epochs 1")
    assert untrained < last == 100


def test_demo_learns_a_flat_folder():
    for number, path in enumerate(photos("classes", each=1)):
        path.rename(f"{number}.JPEG")
        path.parent.rmdir()
    os.rmdir("classes")
    untrained, last = accuracies("demo --images . --epochs 1")
    assert untrained < 70 and last > 90
    Path("1.JPEG").write_bytes(b"")
    assert "1.JPEG" in run("demo --images .", 1).err
