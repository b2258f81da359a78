"""Folders and lists of files, from Python."""

import json
import os
import re
from pathlib import Path

import pytest
from PIL import Image
from support.cli import photos
from torch.utils.data import DataLoader

import shardpipes as sp

GOLDEN = Path(__file__).parents[1] / "golden" / "checkpoint-v2-gifs.json"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def among_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.nii", "#2.nii", "c.nii"):
        Path(name).write_text(name)


def listed(text, **options):
    Path("list.csv").write_text(text)
    return sp.file_list("list.csv", **options)


def labels(pipe):
    return [sample["label"] for sample in pipe]


def classes_of(pipe):
    return tuple(pipe.classes)


def test_a_list_is_an_indexed_source_for_workers():
    pipe = listed("file,label,age\na.nii,dog,3\nc.nii,cat,5", keep=["age"])
    assert classes_of(pipe) == ("cat", "dog")
    loader = DataLoader(pipe.split_by_worker().batch(2), batch_size=None, num_workers=1)
    (batch,) = loader
    assert list(batch["data"]) == [b"a.nii", b"c.nii"] and list(batch["age"]) == ["3", "5"]
    assert batch["label"].tolist() == [1, 0] and len(loader) == 1


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("file,label\na.nii,x\n#2.nii,y\nc.nii,x", {}),
        ("label,file\n#00f,a.nii\n#f00,#2.nii\n#00f,c.nii", {}),
        ("a,0\n#2,1\nc,0", {"file_column": 1, "suffix": ".nii"}),
    ],
)
def test_a_row_may_start_with_a_hash(text, options):
    assert labels(listed(text, **options)) == [0, 1, 0]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Scans\nfile,label\n# note\na.nii,0\n#gone.nii,1\nfile,label", {}),
        ('# note\n{"file": "a.nii", "label": 0}\n// end', {}),
        ("file\na.nii", {}),
        ("file,kind\na.nii,0", {"keep": ["kind"]}),
        ("file,label,age\na.nii,0,3", {}),
        ("file,label\na.nii,x", {"classes": ["classroom", "x"]}),
    ],
)
def test_titles_comments_and_other_columns_need_no_word(text, options):
    assert [sample["data"] for sample in listed(text, **options)] == [b"a.nii"]


def test_a_file_may_be_listed_twice():
    assert labels(listed("a.nii,0\na.nii,1", file_column=1)) == [0, 1]


@pytest.mark.parametrize(
    ("text", "options", "told"),
    [
        ('file,label\na.nii,"x\nc.nii,y"', {}, "line 2: quotes join rows"),
        ("c.nii,1\nfile,label\na.nii,0", {}, "line 1 names the file 'c.nii'"),
        ("file,label\na.nii,x", {"classes": ["Class name", "x"]}, "If that is a heading"),
        ("file,label\na.nii,1.5", {}, "label_type='float'"),
        ("file,kind\na.nii,x", {}, "label_column=, or pass labels=False"),
        ("file,label\na.nii,x", {"classes": ["y"]}, "line 2: the class 'x' is not in classes="),
        ("file,label\na.nii,x", {"classes": ["x", "x"]}, "entry 2 repeats 'x'"),
        ("file,label\na.nii,x", {"delimiter": "::"}, "delimiter='::'"),
        ("file,label\na.nii,x", {"label_type": "text"}, "label_type must be one of"),
    ],
)
def test_errors_name_python_arguments(text, options, told):
    with pytest.raises(sp.PipeError, match=re.escape(told)):
        listed(text, **options)


@pytest.mark.parametrize("twin", ["dog.", "\uff44og"])
def test_labels_that_look_alike_must_be_confirmed(twin):
    text = f"file,label\na.nii,dog\nc.nii,{twin}"
    with pytest.raises(sp.UsageError, match=r"only in punctuation.*label_type='name'"):
        listed(text)
    assert labels(listed(text, label_type="name")) == [0, 1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_classes(encoding):
    Path("classes.txt").write_bytes("émeu \r\ncat\r\n\r\n".encode(encoding))
    pipe = listed("file,label\na.nii,cat", classes="classes.txt")
    assert (labels(pipe), classes_of(pipe)) == ([1], ("émeu", "cat"))


def test_a_folder_gives_every_image_that_decodes():
    os.makedirs("photos/cat")
    names = {"1.GIF": "GIF", "2.jfif": "JPEG", "3": "PNG", "4.jpg_large": "JPEG", "5.tga": "TGA"}
    for width, (name, format) in enumerate(names.items(), 1):
        Image.new("RGB", (width, 8)).save(f"photos/cat/{name}", format)
    for name in ("cat/.DS_Store", "cat/._0.jpg", "cat/notes", "cat/1.xml", "README.md"):
        Path("photos", name).write_text("text")
    widths = [sample["image"].shape[2] for sample in sp.image_folder("photos").decode()]
    assert widths == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("name", "told"),
    [("stray.jpg", "both images, such as stray.jpg"), ("cat/a.HEIC", r"extra_extensions=\['.heic")],
)
def test_an_image_that_would_be_lost_is_refused(name, told):
    photos(classes=["cat"], each=1)
    Path("photos", name).touch()
    with pytest.raises(sp.PipeError, match=told):
        sp.image_folder("photos")
    if "HEIC" in name:
        assert len(sp.image_folder("photos", extra_extensions=["heic"])) == 2


def test_a_checkpoint_from_when_gifs_were_left_out_gives_the_rest_of_its_epoch():
    os.makedirs("photos/cat")
    for n in range(12):
        Path(f"photos/cat/{n}.{'jpg' if n % 3 else 'gif'}").write_text(str(n))
    saved = json.loads(GOLDEN.read_text())
    pipe = sp.image_folder("photos").shuffle_shards().shuffle(5)
    pipe.restore(saved["state"])
    assert [int(sample["image"]) for sample in pipe] == saved["rest"]
    assert sorted(int(sample["image"]) for sample in pipe) == list(range(12))


def test_classes_of_a_folder():
    photos(classes=["cat", "eel"], each=1)
    assert classes_of(sp.image_folder("photos")) == ("cat", "eel")
    os.mkdir("photos/dog")
    pipe = sp.image_folder("photos", classes=["eel", "dog", "cat"])
    assert (labels(pipe), classes_of(pipe)) == ([2, 0], ("eel", "dog", "cat"))
