"""A model on a data by tensor mesh is killed, its data changes, and it resumes on other ranks."""

import subprocess
import sys

import pytest
from scripts import EXAMPLES, environment

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]


def test_no_document_is_repeated_or_lost(tmp_path):
    command = [sys.executable, EXAMPLES / "long_run_audit.py", tmp_path]
    with open(log := tmp_path / "output", "w") as output:
        code = subprocess.call(command, env=environment(), stdout=output, stderr=output)
    assert not code and "0 repeated, 0 lost" in log.read_text(), log.read_text()
