"""Programs that tests start under torchrun, and what they share."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]
EXAMPLES = TESTS.with_name("examples")


def environment():
    """That of this process, for programs that run on the CPU and on loopback."""
    paths = [str(TESTS), str(EXAMPLES), os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }


def torchrun(ranks, script, *arguments, log, fails=False):
    """Run `script` on the CPU and on loopback, and return all that it printed."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # A file, since the workers of a killed rank would hold a pipe open.
    with open(log, "w") as output:
        launcher = subprocess.Popen(
            [*command, script, *map(str, arguments)],
            env=environment(),
            cwd=log.parent,
            stdout=output,
            stderr=output,
        )
        try:
            launcher.wait()
        finally:  # after a timeout, this lets it end its ranks
            launcher.terminate()
            launcher.wait()
    assert bool(launcher.returncode) == fails, log.read_text()
    assert not re.search(r"(pipes|examples)/\S*: UserWarning", log.read_text()), log.read_text()
    return log.read_text()


def put_results(folder, rank, results):
    Path(folder, f"rank{rank}.json").write_text(json.dumps(results))


def results_of(folder, ranks):
    """For each name in the results, a list with each rank's value."""
    each = [json.loads(Path(folder, f"rank{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [results[name] for results in each] for name in each[0]}
