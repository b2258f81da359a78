"""Damaged lists of files give a message, or a dataset that loses no row in silence."""

import os
import random
import re
from pathlib import Path

import pytest

import shardpipes as sp

NAMES = ["a.jpg", "#2.nii", "b c.png", "d.nii", "#5.jpg"]
ROWS = [(name, f"kind{n}") for n, name in enumerate(NAMES)]
FORMS = [
    *("\n".join(map(delimiter.join, [("file", "label"), *ROWS])) for delimiter in ",;\t|"),
    *("\n".join(map(delimiter.join, ROWS)) for delimiter in ", "),
    "Scans\n# by hand\nlabel,file\n" + "\n".join(f'"{label}","{name}"' for name, label in ROWS),
    "\n".join(f'{{"file": "{name}", "label": "{label}"}}' for name, label in ROWS),
]
PIECES = [*',;\t|"\n\r #\\/[]{}:.0\0\ufeff', "file", "label", "null", "\\ud800", "\\u0000", ""]


def damaged(rng):
    text = rng.choice(FORMS)
    for _ in range(rng.randint(0, 3)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(PIECES) + text[at + rng.choice([0, 0, 1, 9]) :]
    return text


@pytest.mark.fuzz
def test_damaged_lists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in NAMES:
        Path(name).write_text(name)
    rng, opened = random.Random(0), 0
    rounds = 2000 * int(os.environ.get("FUZZ_SCALE", 1))
    for _ in range(rounds):
        Path("list.csv").write_bytes((text := damaged(rng)).encode())
        try:
            files = [next(iter(s.values())).decode() for s in sp.file_list("list.csv")]
        except sp.PipeError as error:
            assert "list.csv" in str(error)
            continue
        opened += 1
        # Each line that is still whole must be a sample.
        whole = set(re.split("[\r\n]", text)) & {row for f in FORMS for row in f.split("\n")}
        assert all(name in files for name in NAMES if any(name in row for row in whole)), text
        if text in FORMS:
            assert files == NAMES
    assert opened > rounds // 4
