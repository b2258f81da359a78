"""A released checkpoint gives the rest of its epoch's samples, in their order."""

import json
import re
import tarfile
from itertools import product
from pathlib import Path

import pytest
from checkpoints.cases import CASES, VERSION_2
from checkpoints.record import rest_of_epoch

GOLDEN = Path(__file__).parents[1] / "golden"
RECORDED = {n: json.loads((GOLDEN / f"checkpoints-v{n}.json").read_text()) for n in (2, 3)}
# Since version 3, a stream whose ranks may differ in steps can be finished but not started.
VERSION_3 = [
    name for name in CASES if not re.fullmatch(r"stream, (?!iterable|limit_epoch).*: 2 ranks", name)
]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(GOLDEN / "checkpoints-v2-data.tar.xz") as tar:
        tar.extractall(folder / "data", filter="data")
    return folder


@pytest.mark.filterwarnings("error:the (checkpoint|state_dict)")
@pytest.mark.parametrize(("version", "name"), [*product([2], VERSION_2), *product([3], VERSION_3)])
def test_the_rest_of_the_epoch_follows(version, name, datasets, monkeypatch):
    monkeypatch.chdir(datasets / "data")
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(datasets / "cache"))
    for saved in RECORDED[version][name]:
        assert rest_of_epoch(CASES[name], saved["state"]) == saved["rest"]
