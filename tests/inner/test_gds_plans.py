"""The aligned reads that GPUDirect Storage needs, which no machine without it would notice."""

import numpy as np
import pytest
import torch

from shardpipes import DataError
from shardpipes.device.gds.plan import ReadPlan
from shardpipes.extend import Files, Spans
from shardpipes.storage import list_files


@pytest.mark.parametrize("seed", range(20))
def test_plans_are_aligned_and_cover_their_ranges(tmp_path, seed):
    rng = np.random.default_rng(seed)
    width = int(rng.choice([1, 6, 512, 4096, 9001]))
    data = [rng.bytes(int(size)) for size in rng.integers(width, 300_000, 3)]
    for number, content in enumerate(data):
        (tmp_path / str(number)).write_bytes(content)
    file = rng.integers(3, size=12)
    offset = (
        np.array([rng.integers(len(data[n]) - width + 1) for n in file]) >> seed % 4 << seed % 4
    )
    plan = ReadPlan.of(Spans(Files(list_files(tmp_path)), file, offset, np.full(12, width)))
    buffer = np.zeros(plan.targets[-1], np.uint8)
    for at, view in zip(plan.targets, plan.reads.views(), strict=False):
        buffer[at : at + len(view)] = view
    wanted = b"".join(data[n][at : at + width] for n, at in zip(file, offset, strict=True))
    assert plan.gather(torch.from_numpy(buffer)).numpy().tobytes() == wanted
    assert not (plan.reads.offset % 4096).any() and not (plan.targets % 4096).any()
    assert plan.reads.size.sum() <= 12 * (width + (24 << 10))


def test_a_range_outside_its_file_is_refused(tmp_path):
    (tmp_path / "a").write_bytes(bytes(5000))
    spans = Spans(Files(list_files(tmp_path)), *np.array([[0], [4990], [20]]))
    with pytest.raises(DataError, match="outside the file"):
        ReadPlan.of(spans)
