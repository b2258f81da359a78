import numpy as np
import pytest

import shardpipes as sp

ROWS = [{"n": n, "ids": np.arange(n % 4), "name": f"s{n}"} for n in range(10)]


@pytest.fixture
def shards(tmp_path):
    sp.write_paged(ROWS, tmp_path / "rows")
    return sp.list_shards(tmp_path / "rows")


def test_a_column_and_its_lengths_come_by_every_route(shards, tmp_path):
    paged = shards.read_paged()
    for pipe in (
        paged,
        shards.shuffle_shards().split_by_rank().read_paged().decode().map(str.upper, field="name"),
        sp.from_iterable(ROWS),
        sp.from_iterable(sp.open_dataset(tmp_path / "rows")),
        sp.concat([paged.take(3), sp.from_iterable(ROWS[3:])]),
        sp.zip([sp.from_iterable([{"other": 1}] * 10), paged]),
    ):
        assert pipe.column("n").tolist() == list(range(10))
        tokens = pipe.pack(1, field="ids", keep="n")
        assert sorted(n for row in tokens for n in row["n"]) == [
            n for n in range(10) for _ in range(n % 4)
        ]


def test_what_moves_or_changes_samples_is_named(shards):
    paged = shards.read_paged()
    for pipe, text in [
        (shards, "after the reader"),
        (paged.shuffle(4), r"shuffle\(4\) before it"),
        (paged.split_by_rank(), r"Put pack\(\) first"),
        (paged.decode(on_error="replace"), "replace"),
        (paged.filter(bool), "a stream"),
        (paged.map(dict), "may change it"),
        (paged.map(abs, field="n"), "may change it"),
        (sp.from_iterable([{"m": 1}]), "item 0 has no field 'n'"),
    ]:
        with pytest.raises(sp.UsageError, match=text):
            pipe.pack(4, field="n")
    for pipe in (paged, shards.read_paged(["ids"])):
        with pytest.raises(sp.UsageError, match="choose from"):
            pipe.column("m")
    with pytest.raises(sp.UsageError, match="must hold sequences"):
        sp.from_iterable([{"n": None}]).bucket("n", max_tokens=4)
