"""Ways to run a pipe as ranks and workers would, and to resume it at every step."""

import copy
import json
import warnings
from itertools import zip_longest
from types import SimpleNamespace

import numpy as np
import pytest
import torch

_END = object()


def plain(item):
    """An item as nested lists, which compare by value."""
    if isinstance(item, dict):
        return {name: plain(value) for name, value in item.items()}
    if isinstance(item, list | tuple):
        return [plain(value) for value in item]
    return item.tolist() if isinstance(item, torch.Tensor | np.ndarray) else item


def run(items):
    return [plain(item) for item in items]


def flat(batches, field=None):
    return [value for batch in batches for value in plain(batch[field] if field else batch)]


def _as_worker(pipe, worker, workers):
    """Run a pipe in this process, while torch's `get_worker_info` says that it is a worker."""
    info = SimpleNamespace(id=worker, num_workers=workers, seed=worker, dataset=pipe)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setattr("torch.utils.data._utils.worker._worker_info", info)
        patch.setenv("SHARDPIPES_TORCH_PICKLING", "1")  # ours would stay after the test
        warnings.filterwarnings("ignore", "this DataLoader starts its workers in a way")
        return run(pipe)


def on_workers(pipe, workers, epoch=0, step=0, restored=None):
    """What a DataLoader with this many workers yields, without the cost of starting them.

    They start at `epoch` and `step`, or at the checkpoint `restored`.
    """
    shares = []
    for worker in range(workers):
        twin = copy.copy(pipe)
        if restored:
            twin.restore(restored)
        else:
            twin.resume(epoch, step)
        shares.append(_as_worker(twin, worker, workers))
    return [
        item for turn in zip_longest(*shares, fillvalue=_END) for item in turn if item is not _END
    ]


def epoch_of(pipe, epoch):
    twin = copy.copy(pipe)
    twin.set_epoch(epoch)
    return run(twin)


def assert_resumes_everywhere(build, epoch=1):
    """Resume by position, by checkpoint and by state at 0, at every step, and after the end."""
    whole, following = epoch_of(build(), epoch), epoch_of(build(), epoch + 1)
    assert whole, "an empty epoch proves nothing"

    live = build()
    live.resume(epoch, 0)
    items = iter(live)
    states = [live.state_dict()] + [live.state_dict() for _ in items] + [live.state_dict()]

    for step, state in enumerate(states):
        by_position, by_checkpoint, by_state = build(), build(), build()
        by_position.resume(epoch, step)
        by_checkpoint.restore(json.loads(json.dumps(live.checkpoint(epoch, step))))
        by_state.load_state_dict(json.loads(json.dumps(state)))
        for pipe in (by_position, by_checkpoint, by_state):
            assert run(pipe) == whole[step:], f"resumed at step {step}"
        assert run(by_state) == run(by_checkpoint) == following

        # A state saved by a resumed pipe is as good as the first.
        by_state.load_state_dict(state)
        next(iter(by_state), None)
        by_position.load_state_dict(by_state.state_dict())
        assert run(by_position) == whole[step + 1 :], f"resumed twice from step {step}"
