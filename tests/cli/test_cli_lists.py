"""Lists of files, as people save them."""

import os
from pathlib import Path

import pytest
from support.cli import column, files, run

NAMES = ["a/one 1.jpg", "a/café.png", "b/two.JPEG"]
CLEAN = "file,label\na/one 1.jpg,dog\na/café.png,cat\nb/two.JPEG,dog\n"
ROWS = CLEAN.partition("\n")[2]
JSON = [
    '{"file": "a/one 1.jpg", "label": "dog"}',
    '{"label": "cat", "File": "a/caf\\u00e9.png"}',
    '{"file": "b\\\\two.JPEG", "label": "dog"}',
]


@pytest.fixture(autouse=True)
def among_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in NAMES:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(name)


def convert(content, options="", code=0, name="list.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return run(f"convert {name} data --overwrite {options}", code)


def labelled(*labels):
    return "file;label\n" + "".join(f"{n};{v}\n" for n, v in zip(NAMES, labels, strict=True))


SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": ROWS.replace(",", " "),
    "spaces-and-header": CLEAN.replace(",", " "),
    "bom-crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-32": CLEAN.encode("utf-32"),
    "quotes-and-spaces": "".join(
        '"' + row.replace(",", '" "') + '"\n' for row in ROWS.splitlines()
    ),
    "blank-rows": "\n,\n" + CLEAN.replace("\n", "\n \n,,\n"),
    "title": "Image,\nExported by us; 2024, March\n\n" + CLEAN,
    "title-no-header": "Our animals\n" + ROWS,
    "sep-line": "sep=;\n" + CLEAN.replace(",", ";"),
    "comments": "# by hand\n" + CLEAN + "# the end\n",
    "headings": CLEAN.replace("file,label", " File Name , CLASS "),
    "upper-case-paths": CLEAN.replace("a/one", "A/ONE").replace("JPEG", "jpeg"),
    "decomposed": CLEAN.replace("é", "e\u0301"),
    "backslashes": CLEAN.replace("a/", ".\\a\\").replace("b/", "b\\"),
    "quotes": "".join('"' + row.replace(",", '" , "') + '" \n' for row in CLEAN.splitlines()),
    "trailing-cells": CLEAN.replace("\n", ",,\n"),
    "no-header": ROWS,
    "label-first": "".join(",".join(row.split(",")[::-1]) + "\n" for row in ROWS.splitlines()),
    "pandas-index": "".join(f"{n or ''},{row}\n" for n, row in enumerate(CLEAN.splitlines())),
    "joined": CLEAN.replace("b/two", "\ufefffile,label\nb/two"),
    "json-lines": "\n".join(JSON),
    "json-lines-windows": "\ufeff" + "\r\n\r\n".join(JSON),
    "json-array": "[\n" + ",\n".join(JSON) + "\n]\n",
}


@pytest.mark.parametrize("form", SAME)
def test_forms_give_the_same_dataset(form):
    told = convert(SAME[form], name="list.jsonl" if "json" in form else "list.csv").out
    assert column("data", "image") == [name.encode() for name in NAMES]
    assert column("data", "label") == [1, 0, 1]
    assert "0  cat\n    1  dog" in told and files("data")["paged-classes.txt"] == b"cat\ndog\n"


@pytest.mark.parametrize(
    ("content", "options", "labels"),
    [
        (labelled(5, "007", -1), "", [5, 7, -1]),
        (labelled("3.0", "2,0", "1.000000000000000000e+01"), "", [3, 2, 10]),
        (labelled("\uff13", "\u22121", "+2"), "", [3, -1, 2]),
        (labelled(0.5, 2, "1e-1"), "--label-type float", [0.5, 2.0, 0.1]),
        (labelled("a", "A", 7), "--label-type name", [2, 1, 0]),
        (CLEAN.encode("cp1252"), "--encoding cp1252", [1, 0, 1]),
        ("Bild;Art\na/café.png;4", "--file-column bild --label-column art", [4]),
        ("x,a/café.png,4", "--label-column 3", [4]),
        ("id,label\ncafé,4", "--file-column id --suffix .png --root a", [4]),
    ],
)
def test_labels_and_options(content, options, labels):
    convert(content, options)
    assert column("data", "label") == labels


def test_other_columns_are_kept_on_request():
    content = 'file,label,Caption\na/café.png,0,"one, ""two"" ,\nthree; b.jpg"\n'
    assert "with the fields image, label." in convert(content).out
    convert(content, "--keep caption")
    assert column("data", "caption") == ['one, "two" ,\nthree; b.jpg']
    convert('{"path": "a/café.png", "tags": [1, 2]}', "--keep tags", name="list.jsonl")
    assert list(column("data", "tags")[0]) == [1, 2]


@pytest.mark.parametrize(
    ("content", "code", "message"),
    [
        ("", 1, "lists no files"),
        ("file,label\n", 1, "lists no files"),
        (CLEAN.encode("cp1252"), 1, "line 3: this is not utf-8 text"),
        (CLEAN + "\0", 1, "NUL"),
        (CLEAN + "Total,3\n", 1, "line 5: there is no file 'Total'"),
        ("c/gone.jpg,cat\n" + ROWS, 1, "line 1: there is no file"),
        ("C:\\photos\\x.jpg,1", 1, "--root"),
        (CLEAN + "a/café.png,big,cat\n", 1, "line 5: ['a/café.png', 'big', 'cat'] has 3 cells"),
        (CLEAN.replace("cat", '"cat'), 1, "line 3: unexpected end of data"),
        (ROWS.replace("dog", "", 1), 1, "line 1: the label is missing"),
        ("Bild,Art\n" + ROWS, 2, "--file-column"),
        ("image,path,label\nx,a/café.png,1", 2, "['image', 'path'] holds the files"),
        ("file,kind\n" + ROWS, 2, "--label-column"),
        ("file,label,class\na/café.png,1,2", 2, "['label', 'class'] holds the labels"),
        ("file,label,label\na/café.png,1,2", 1, "2 columns named 'label'"),
        ("a/café.png;x,b/two.JPEG", 2, "--delimiter"),
        (labelled(1, 2, "1.200"), 2, "line 4: the label '1.200' is not a plain whole number"),
        (labelled(1, 2, "1,5"), 2, "--label-type"),
        (labelled(1, "n/a", 2), 2, "line 3: the label 'n/a' may stand for a missing value"),
        (labelled(1, "about 2", 2), 2, "'about 2' stands among labels such as '1'"),
        (labelled("cat", "Cat", "dog"), 2, "only in letter case"),
        (JSON[0] + '\n\n{"file": "a', 1, "line 3: Unterminated string"),
        ('{"file": "a/café.png", "label": [1]}', 1, "not one number or name"),
        ('{"file": "a/café.png", "label": 1, "Label": 2}', 1, "has two values"),
        pytest.param("[" * 100_000, 1, "must be a JSON object", id="deep"),
        pytest.param("#" * 100_000, 1, "lists no files", id="comment"),
    ],
)
def test_doubt_is_a_message(content, code, message):
    assert message in convert(content, code=code).err
    assert not Path("data").exists()


def test_a_name_that_fits_two_files_is_not_guessed():
    Path("b/TWO.jpeg").write_text("other")
    if len(os.listdir("b")) == 1:
        pytest.skip("this file system ignores letter case")
    assert "there is no file" in convert("b/two.jpeg,0", code=1).err
