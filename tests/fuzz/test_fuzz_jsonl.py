"""Damaged JSON Lines give exactly the lines that are still objects, and a message for the rest."""

import json
import os
import random
import re

import pytest

import shardpipes as sp

TEXT = b"".join(
    json.dumps({"n": n, "text": "é\n" * n, "more": {"a": [1.5, None]}}).encode() + b"\n"
    for n in range(8)
)
PIECES = [bytes([byte]) for byte in b'{}[]",:\\\n\r \t\x00\x0c\xff\xc30e-.']
PIECES += [b"", b"\xef\xbb\xbf", b"\\ud800", b"null", b"1e999", b"9" * 30, b"9" * 5000, b"\n{}\n"]


def by_hand(data):
    """The objects, and the numbers of the bad lines."""
    rows, bad = [], []
    for number, line in enumerate(data.split(b"\n"), 1):
        if (line := line.removeprefix(b"\xef\xbb\xbf")).strip():
            try:
                rows.append({**json.loads(line.decode())})
            except (ValueError, TypeError):
                bad.append(number)
    return rows, bad


@pytest.mark.fuzz
def test_damaged_json_lines(tmp_path, caplog):
    rng, opened, rounds = random.Random(0), 0, 150 * int(os.environ.get("FUZZ_SCALE", 1))
    for number in range(rounds):
        data = TEXT
        for _ in range(rng.randint(0, 4)):
            at = rng.randrange(len(data) + 1)
            data = data[:at] + rng.choice(PIECES) + data[at + rng.choice([0, 0, 1, 40]) :]
        (path := tmp_path / f"{number}.jsonl").write_bytes(data)
        rows, bad = by_hand(data)
        caplog.clear()
        try:
            shards = sp.list_shards(path, cache_dir=tmp_path / "cache")
            found = list(shards.read_jsonl(index=number % 3 > 0).decode(on_error="skip"))
        except sp.DataError as error:
            assert path.name in str(error) and bad, data
            continue
        opened += 1
        assert found == rows, data
        assert list(map(int, re.findall(r"jsonl, line (\d+)", caplog.text))) == bad, data
    assert opened > rounds // 2
