"""Folders and lists of files, from Python."""

import os
import re
from pathlib import Path

import pytest
from support.cli import photos
from torch.utils.data import DataLoader

import shardpipes as sp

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
    return pipe._chain.dataset.columns["label"].spec.classes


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
    ("text", "options", "told"),
    [
        ("Scans\nfile,label\n# note\na.nii,0\n#gone.nii,1\nfile,label", {}, "passed over 4 lines"),
        ('# note\n{"file": "a.nii", "label": 0}\n// end', {}, "passed over 2 lines"),
        ("file\na.nii", {}, "samples have none. Name one with label_column=, or pass labels=False"),
        ("file,kind\na.nii,0", {"keep": ["kind"]}, "samples have none"),
        ("file,label,age\na.nii,0,3", {}, "not stored: age"),
        ("file,label,Age_In_Years\na.nii,0,3", {}, "not stored: Age_In_Years"),
        ('{"file": "a.nii", "label": 0, "input_ids": [1]}', {}, "not stored: input_ids"),
        ('file,label\na.nii,"x\nc.nii,y"', {}, "line 2: quotes join rows"),
        ("file,label\na.nii,x", {"classes": ["Class name", "x"]}, "If that is a heading"),
    ],
)
def test_what_a_list_leaves_out_is_said(text, options, told):
    with pytest.warns(UserWarning, match=re.escape(told)):
        assert len(listed(text, **options)) == 1


@pytest.mark.parametrize(
    ("text", "options", "told"),
    [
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
def test_labels_that_look_alike_are_pointed_out(twin):
    with pytest.warns(UserWarning, match="They stay two classes"):
        assert labels(listed(f"file,label\na.nii,dog\nc.nii,{twin}")) == [0, 1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_classes(encoding):
    Path("classes.txt").write_bytes("émeu \r\ncat\r\n\r\n".encode(encoding))
    pipe = listed("file,label\na.nii,cat", classes="classes.txt")
    assert (labels(pipe), classes_of(pipe)) == ([1], ("émeu", "cat"))


def test_what_a_folder_leaves_out_is_said():
    photos(classes=["cat"], each=1)
    for name in ("cat/.DS_Store", "cat/._0.jpg"):
        Path("photos", name).touch()
    before = sp.image_folder("photos")
    for name in ("cat/1.GIF", "cat/.2.jpg", "cat/notes", "stray.jpg"):
        Path("photos", name).touch()
    with pytest.warns(UserWarning, match=r"left out 4 entries .* extra_extensions=\['.gif'\]"):
        after = sp.image_folder("photos")
    assert list(after) == list(before)
    assert after._chain.dataset.identity == before._chain.dataset.identity
    with pytest.warns(UserWarning, match="left out 3 entries"):
        assert len(sp.image_folder("photos", extra_extensions=["gif"])) == 2


def test_classes_of_a_folder():
    photos(classes=["cat", "eel"], each=1)
    assert classes_of(sp.image_folder("photos")) == ("cat", "eel")
    os.mkdir("photos/dog")
    pipe = sp.image_folder("photos", classes=["eel", "dog", "cat"])
    assert (labels(pipe), classes_of(pipe)) == ([2, 0], ("eel", "dog", "cat"))
