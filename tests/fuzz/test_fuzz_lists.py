"""Damaged lists of files give a dataset or a message."""

import os
import random
from pathlib import Path

import pytest
from cli.test_cli_lists import SAME, among_files  # noqa: F401
from support.cli import run


@pytest.mark.fuzz
def test_damaged_lists():
    rng = random.Random(0)
    forms = [form for form in SAME.values() if isinstance(form, str)]
    pieces = [*',;\t|"\n\r #\\/[]{}:.0\0\ufeff', "file", "label", "null", "\\ud800", "\\u0000", ""]
    for _ in range(150 * int(os.environ.get("FUZZ_SCALE", 1))):
        text = rng.choice(forms)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(pieces) + text[at + rng.choice([0, 0, 1, 9, 99]) :]
        Path("list.csv").write_bytes(text.encode())
        result = run("info list.csv", code=None)
        assert result.code == 0 or "list.csv" in result.err
