"""shardpipes convert."""

import gzip
import io
import lzma
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.cli import column, files, photos, run
from support.peer_writers import make_mds
from support.servers import file_server, s3_options, seaweedfs

import shardpipes as sp

PEERS = Path(__file__).parents[1] / "peer_files"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_class_folders():
    photos()
    assert "1  dog" in run("convert photos data").out
    assert list(sp.open_dataset("data")) == list(sp.image_folder("photos"))
    assert files("data")["paged-classes.txt"] == b"cat\ndog\neel\n"


def test_a_flat_folder_keeps_names():
    photos(classes=["cat"], each=11)
    run("convert photos/cat data")
    assert column("data", "name") == [f"{number}.jpg" for number in range(11)]
    shutil.copy("photos/cat/0.jpg", "photos")
    assert "both images" in run("convert photos other", 2).err


def test_jpeg_options_are_those_of_the_library_for_any_workers():
    jpeg = sp.Jpeg(70, 32)
    expected = [jpeg(path.read_bytes()) for path in photos()]
    for workers in (0, 2):
        run(f"convert photos w{workers} --quality 70 --max-side 32 --workers {workers}")
    assert column("w0", "image") == expected
    assert files("w0") == files("w2")


def test_pixels():
    expected = [sp.Pixels(32)(path.read_bytes()) for path in photos()]
    run("convert photos data --pixels --max-side 32")
    assert column("data", "image") == expected
    assert "--pixels stores no" in run("convert photos other --pixels --jpeg", 2).err


def test_exif_transpose():
    os.mkdir("flat")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20)).save("flat/a.jpg", exif=exif)
    run("convert flat data --exif-transpose")
    assert Image.open(io.BytesIO(column("data", "image")[0])).size == (20, 40)


@pytest.mark.parametrize("options", ["", "--jpeg --workers 2"])
def test_a_bad_image_is_named_or_skipped(options, caplog):
    photos()[5].write_bytes(b"<html>")
    error = run("convert photos data --jpeg --workers 2", 1).err
    assert "dog/1.jpg" in error and "--skip-bad" in error
    run(f"convert photos data --skip-bad --overwrite {options}")
    assert column("data", "label") == [0] * 4 + [1] * 3 + [2] * 4
    assert "dog/1.jpg" in caplog.text


def test_overwrite_and_append_keep_labels_true():
    photos(each=1)
    photos("more", ["ant", "dog"], each=1)
    run("convert photos data")
    assert "--overwrite" in run("convert more data", 2).err
    run("convert more data --append")
    assert column("data", "label") == [0, 1, 2, 3, 1]
    assert files("data")["paged-classes.txt"] == b"cat\ndog\neel\nant\n"

    run("convert more other")
    assert "another way" in run("convert other data --append", 2).err
    assert "different ways" in run("convert other data joined", 2).err
    Path("data/paged-classes.txt").unlink()
    assert "--classes" in run("convert more data --append", 2).err
    run("convert more/ant other --overwrite")
    assert "paged-classes.txt" not in files("other")


def test_validation_takes_the_classes_of_training():
    photos(each=1)
    photos("val", ["eel"], each=1)
    run("convert photos train")
    run("convert val data --classes train/paged-classes.txt")
    assert column("data", "label") == [2]
    photos("val", ["fox"], each=1)
    assert "'fox' is not in" in run("convert val new --classes train/paged-classes.txt", 1).err


def test_classes_name_labels_that_are_numbers():
    np.save("y.npy", np.array([1, 0]))
    Path("classes.txt").write_text("cat\ndog")
    run("convert label=y.npy data --classes classes.txt")
    assert files("data")["paged-classes.txt"] == b"cat\ndog\n"


def test_an_empty_class_needs_the_list_of_classes():
    photos(classes=["cat", "eel"], each=1)
    os.mkdir("photos/dog")
    assert "--classes" in run("convert photos data", 1).err
    Path("classes.txt").write_text("cat\ndog\neel\n")
    run("convert photos data --classes classes.txt")
    assert column("data", "label") == [0, 2]


@pytest.mark.parametrize("source", ["photos", "photos/cat"])
def test_every_kind_of_image_is_taken(source):
    photos(classes=["cat"], each=1)
    Image.new("RGB", (8, 8)).save("photos/cat/1.gif")
    Image.new("RGB", (8, 8)).save("photos/cat/2.jfif", "JPEG")
    assert run(f"convert {source} data").err == ""
    assert len(column("data", "image")) == 3


def interrupted(command, monkeypatch):
    """Press Ctrl-C as the third shard is about to get its name."""

    def link_two(source, target, link=os.link):
        if Path(target).match("00002-*.pages"):
            raise KeyboardInterrupt
        link(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "link", link_two)
        return run(command, 130)


def test_running_again_goes_on(monkeypatch):
    photos()
    run("convert photos whole --shard-bytes 8K")
    command = "convert photos data --shard-bytes 8K"
    assert "repeat the command" in interrupted(command, monkeypatch).err
    done = {path: path.stat().st_mtime_ns for path in Path("data").glob("*.pages")}
    run(command)
    assert files("data") == files("whole")
    assert done and all(path.stat().st_mtime_ns == time for path, time in done.items())


def test_a_list_that_changed_is_not_continued(monkeypatch):
    (path,) = photos(classes=["cat"], each=1)
    rows = [f"{path},0"] * 1000
    Path("list.csv").write_text("\n".join(rows))
    interrupted("convert list.csv data --shard-bytes 100K", monkeypatch)
    rows[1] = f"{path},1"  # too few of the rows are sampled to notice this one
    Path("list.csv").write_text("\n".join(rows))
    assert "other input" in run("convert list.csv data --shard-bytes 100K", 2).err


def test_parts_give_the_bytes_of_one_machine(monkeypatch):
    photos()
    run("convert photos whole --shard-bytes 8K")
    for part in (2, 0, 1):
        told = run(f"convert photos array --shard-bytes 8K --part {part}/3").out
        assert ("holds 12 samples" in told) == (part == 1)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        assert ("part is done" in run("convert photos ranks --shard-bytes 8K").out) == (rank == "0")
    assert files("array") == files("ranks") == files("whole")


@pytest.mark.slow
def test_torchrun():
    photos()
    run("convert photos whole --shard-bytes 8K --jpeg")
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint"
    launch += " 127.0.0.1:0 --local-addr 127.0.0.1"
    convert = "-m shardpipes convert photos data --shard-bytes 8K --jpeg"
    subprocess.run([sys.executable, *launch.split(), *convert.split()], check=True, timeout=170)
    assert files("data") == files("whole")


def test_npy():
    x = np.arange(24, dtype=np.float32).reshape(6, 4)
    np.save("x0.npy", x[:3])
    np.save("x1.npy", x[3:])
    np.save("y.npy", np.arange(6))
    run("convert x=x*.npy label=y.npy aligned")
    assert np.array_equal(column("aligned", "x"), x) and column("aligned", "label") == [*range(6)]
    run("convert x0.npy x1.npy each --file-per-sample")
    assert np.array_equal(column("each", "data"), x.reshape(2, 3, 4))
    np.arange(5, dtype=np.uint16).tofile("tokens.bin")
    run("convert tokens.bin tokens --dtype uint16")
    assert column("tokens", "data") == [*range(5)]
    assert "every source must" in run("convert x=x0.npy y.npy mixed", 2).err


@pytest.mark.parametrize(
    ("source", "fields"),
    [("wds_plain/*.tar", None), ("mds_zstd/data", ["id", "jpg", "meta"]), ("beton_raw", None)],
)
def test_other_formats(source, fields):
    source = PEERS / source
    if (packed := source / "data.beton.xz").exists():
        (source := Path("data.beton")).write_bytes(lzma.decompress(packed.read_bytes()))
    run(f"convert '{source}' data" + (f" --fields {','.join(fields)}" if fields else ""))
    np.testing.assert_equal(
        list(sp.open_dataset("data")), list(sp.open_dataset(source, fields=fields))
    )


def test_a_beton_of_raw_and_encoded_images():
    Path("a.beton").write_bytes(lzma.decompress((PEERS / "beton_mixed/data.beton.xz").read_bytes()))
    run("convert a.beton data --jpeg --workers 0")
    assert column("data", "image") == list(map(sp.Jpeg(), column("a.beton", "image")))
    run("convert a.beton copy")
    run("convert a.beton tars --to tar")
    for ours in (column("copy", "image"), column("tars", "image.png")):
        for image, stored in zip(ours, column("a.beton", "image"), strict=True):
            if isinstance(stored, bytes):
                assert image == stored
            else:
                assert np.array_equal(Image.open(io.BytesIO(image)), stored)


@pytest.mark.parametrize("count", [6, 3000])
def test_mds_arrays_keep_their_dtypes(count):
    rows = [(b"\x08\x04\x01\x07",)] * count
    rows[count // 2 + 1] = (b"\x11\x04\x01\xff\xff",)
    make_mds(Path("mds"), {"x": ("ndarray", None)}, [rows])
    if count > 64:  # more than the writer examines
        assert "'mixed' if dtypes do" in run("convert mds data", 1).err
        run("convert mds data --type x=mixed --overwrite")
    else:
        run("convert mds data")
    first, odd = column("data", "x")[count // 2 :][:2]
    assert (first.dtype, first.tolist(), odd.dtype, odd.tolist()) == ("uint8", [7], "int16", [-1])


def test_only_the_chosen_field_of_a_streamed_tar_is_encoded():
    paths = photos(each=1)
    Image.new("L", (8, 8)).save("mask.png")
    with gzip.open("a.tar.gz", "wb") as file, tarfile.open(fileobj=file, mode="w") as tar:
        for number, path in enumerate(paths):
            tar.add(path, f"{number}.jpg")
            tar.add("mask.png", f"{number}.png")
    assert "--image-field" in run("convert a.tar.gz data --jpeg", 2).err
    run("convert a.tar.gz data --jpeg --image-field jpg")
    assert column("data", "jpg") == [sp.Jpeg()(path.read_bytes()) for path in paths]
    assert column("data", "png") == [Path("mask.png").read_bytes()] * 3


def test_paged_to_tar():
    images = [path.read_bytes() for path in photos()]
    run("convert photos data")
    run("convert data tars --to tar --shard-bytes 20K")
    assert column("tars", "image.jpg") == images
    assert column("tars", "label.cls") == [str(n // 4).encode() for n in range(12)]
    assert "--overwrite" in run("convert data tars --to tar", 2).err
    assert "among the input" in run("convert tars tars --to tar --overwrite", 2).err


@pytest.fixture
def no_cloud(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path / "cache"))


def test_from_a_web_server(no_cloud, tmp_path):
    photos()
    run("convert photos data")
    with file_server(tmp_path) as server:
        assert "finished" in run(f"info {server.url}/data").out
        run(f"verify {server.url}/data")
        run(f"convert {server.url}/data copy")
    assert list(sp.open_dataset("copy")) == list(sp.open_dataset("data"))
    assert files("copy")["paged-classes.txt"] == b"cat\ndog\neel\n"


@pytest.mark.s3
def test_to_object_storage(no_cloud, tmp_path):
    photos()
    os.mkdir("weed")
    with seaweedfs(tmp_path / "weed") as url:
        options = " ".join(f"--storage-option {n}={value}" for n, value in s3_options(url).items())
        run(f"convert photos s3://bucket/data --shard-bytes 8K --part 0/2 {options}")
        assert "unfinished" in run(f"info s3://bucket/data {options}", 1).out
        run(f"convert photos s3://bucket/data --shard-bytes 8K --part 1/2 {options}")
        run(f"verify s3://bucket/data {options}")
        run(f"convert s3://bucket/data s3://bucket/tars --to tar {options}")
        assert "12 samples" in run(f"index s3://bucket/tars {options}").out
        run(f"convert s3://bucket/data copy {options}")
    assert list(sp.open_dataset("copy")) == list(sp.image_folder("photos"))
    assert files("copy")["paged-classes.txt"] == b"cat\ndog\neel\n"
