"""`trace` names the samples that a step holds."""

import numpy as np
import pytest
from support.chains import run

import shardpipes as sp


@pytest.fixture
def corpora(tmp_path):
    for name in ("web", "code"):
        rows = [{"input_ids": np.arange(1 + n * 7 % 20), "id": f"{name} {n}"} for n in range(90)]
        for part in range(3):
            sp.write_paged(rows[30 * part :][:30], tmp_path / name, append=part > 0)
    return {name: sp.list_shards(tmp_path / name) for name in ("web", "code")}


def named(trace):
    return [f"{each.source} {each.index}" for each in trace]


def test_packed_documents_of_a_mix_on_any_rank_and_after_a_restore(corpora):
    def build(**place):
        inputs = {
            n: c.shuffle_shards().read_paged().pack(16, keep="id") for n, c in corpora.items()
        }
        mixed = sp.mix(inputs, {"web": 2, "code": 1}, source_field="corpus")
        return mixed.split_by_rank(**place).shuffle(8).batch(3)

    for state in (None, build(rank=0, world_size=3).checkpoint(1, 4)):
        pipe, alone = build(rank=1, world_size=2), build()
        for each in (pipe, alone):
            each.restore(state) if state else each.resume(1, 4)
        for step, batch in enumerate(run(pipe), 4):
            trace = alone.trace(1, step, rank=1, world_size=2)
            assert named(trace) == [name for row in batch["id"] for name in row]
            assert [row[0].split()[0] for row in batch["id"]] == batch["corpus"]
            assert "cu_seq_lens_q" in batch and trace == pipe.trace(1, step)
            for each in trace:
                file = run(corpora[each.source])[each.index // 30]
                assert (each.path, each.row) == (file.path, each.index % 30)


def test_chosen_bucketed_and_unbatched_samples(corpora):
    samples = corpora["web"].read_paged(index_field="at").select(np.arange(80, 3, -2))
    for pipe in (samples.bucket("input_ids", max_tokens=60), samples.batch(4).unbatch().batch(3)):
        for step, batch in enumerate(run(pipe)):
            assert [each.index for each in pipe.trace(0, step)] == batch["at"]


def test_windows_and_images_name_their_files(tmp_path):
    for number in range(2):
        np.arange(10, dtype="u2").tofile(tmp_path / f"{number}.bin")
    windows = sp.list_shards(tmp_path).read_tokens("uint16", window=sp.Window(4, stride=4))
    (found,) = windows.trace(0, 3)
    assert (found.path, found.index, found.row) == (str(tmp_path / "1.bin"), 3, 2)
    (tmp_path / "pets/cat").mkdir(parents=True)
    (tmp_path / "pets/cat/1.jpg").write_bytes(b"never read")
    assert sp.image_folder(tmp_path / "pets").decode().trace(0, 0)[0].path.endswith("cat/1.jpg")


def test_a_stream_and_a_step_past_the_end_are_refused():
    with pytest.raises(sp.UsageError, match="is a stream"):
        sp.from_iterable(range(4)).filter(bool).trace(0, 0)
    with pytest.raises(sp.UsageError, match="no step 4"):
        sp.from_iterable(range(4)).trace(0, 4)
