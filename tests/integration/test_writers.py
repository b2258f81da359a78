"""Fresh files from pandas, polars, DuckDB, `datasets` and FFmpeg, read by them and by us."""

import datetime
import decimal
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import shardpipes as sp

pytestmark = [pytest.mark.writers, pytest.mark.filterwarnings("error::UserWarning")]

ROWS = 40
PLAIN = {
    "n": list(range(ROWS)),
    "score": [n / 4 for n in range(ROWS)],
    "flag": [n % 3 == 0 for n in range(ROWS)],
    "rare": [None if n == 33 else n for n in range(ROWS)],
    "text": [None if n % 7 == 1 else f'é "{n}",\n雪' for n in range(ROWS)],
}
NESTED = {
    "ids": [list(range(n % 4)) for n in range(ROWS)],
    "words": [["a"] * (n % 3) for n in range(ROWS)],
    "meta": [{"width": n, "name": str(n)} for n in range(ROWS)],
}
TYPED = {
    "blob": [bytes([n]) * 1500 for n in range(ROWS)],
    "at": [datetime.datetime(2024, 1, 1, 0, n) for n in range(ROWS)],
    "day": [datetime.date(2024, 1, 1 + n % 28) for n in range(ROWS)],
    "price": [decimal.Decimal(n) / 4 for n in range(ROWS)],
}
COLUMNS = {"jsonl": PLAIN | NESTED}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


def plain(value):
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return plain(value.tolist())
    return None if value != value else value  # pandas has NaN for every missing value


def with_pandas(table, path):
    import pandas as pd

    frame = table.to_pandas()
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
        return pd.read_json(path, lines=True).to_dict("records")
    format = {".parquet": "parquet", ".arrow": "feather"}[path.suffix]
    getattr(frame, f"to_{format}")(path)
    return getattr(pd, f"read_{format}")(path).to_dict("records")


def with_polars(table, path):
    import polars as pl

    format = {".parquet": "parquet", ".arrow": "ipc", ".jsonl": "ndjson"}[path.suffix]
    getattr(pl.from_arrow(table), f"write_{format}")(path)
    return getattr(pl, f"read_{format}")(path).to_dicts()


def with_duckdb(table, path):
    import duckdb

    if path.suffix == ".arrow":
        pytest.skip("DuckDB writes Arrow files only with an extension")
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        database.register("rows", table)
        database.execute(f"copy rows to '{path}'")
        found = database.execute(f"from '{path}'")
        names = [column[0] for column in found.description]
        return [dict(zip(names, row, strict=True)) for row in found.fetchall()]


def with_datasets(table, path):
    import datasets

    dataset, cache = datasets.Dataset(table), str(path.parent / ".cache")
    if path.suffix == ".arrow":
        dataset.save_to_disk(path)
        return list(datasets.load_from_disk(path))
    format = {".parquet": "parquet", ".jsonl": "json"}[path.suffix]
    getattr(dataset, f"to_{format}")(path)
    return list(getattr(datasets.Dataset, f"from_{format}")(str(path), cache_dir=cache))


WRITERS = [with_pandas, with_polars, with_duckdb, with_datasets]


def assert_reads_as(source, format, expected):
    pipe = sp.list_shards(source).read(format)
    assert plain(list(pipe)) == plain(expected)
    batches = list(pipe.batch(8))
    for name in expected[0]:
        found = [value for batch in batches for value in plain(batch[name])]
        assert found == plain([row[name] for row in expected])
        assert len({getattr(batch[name], "dtype", list) for batch in batches}) == 1


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("format", ["parquet", "arrow", "jsonl"])
def test_a_table_has_the_values_that_its_writer_reads(tmp_path, format, write):
    table = pa.table(COLUMNS.get(format, PLAIN | NESTED | TYPED))
    expected = write(table, path := tmp_path / f"table.{format}")
    assert_reads_as(path, format, expected)


def test_csv_files_give_the_rows_that_were_written(tmp_path):
    import datasets
    import duckdb
    import polars as pl

    table = pa.table(PLAIN | {"text": [text or "none" for text in PLAIN["text"]]})
    table.to_pandas().to_csv(tmp_path / "pandas.csv", index=False)
    table.to_pandas().to_csv(tmp_path / "german.csv", sep=";", decimal=",", index=False)
    table.to_pandas().to_csv(tmp_path / "pandas.tsv.gz", sep="\t", index=False)
    pl.from_arrow(table).write_csv(tmp_path / "polars.csv", include_bom=True)
    duckdb.from_arrow(table).write_csv(str(tmp_path / "duckdb.csv"))
    datasets.Dataset(table).to_csv(tmp_path / "datasets.csv")
    for path in tmp_path.iterdir():
        assert_reads_as(path, "csv", table.to_pylist())


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_the_files_of_all_writers_make_one_table(tmp_path, format):
    table = pa.table(COLUMNS.get(format, PLAIN | NESTED | TYPED))
    for number, write in enumerate(WRITERS):
        write(table.slice(10 * number, 10), tmp_path / f"{number}.{format}")
    assert_reads_as(tmp_path, format, table.to_pylist())


def test_categories_views_and_arrays_of_polars(tmp_path):
    import polars as pl

    schema = {"kind": pl.Categorical, "size": pl.Enum(["s", "l"]), "xy": pl.Array(pl.Float32, 2)}
    rows = [{"kind": str(n % 3), "size": "sl"[n % 2], "xy": [n / 2, 0.5]} for n in range(ROWS)]
    frame = pl.DataFrame(rows, schema)
    frame.write_parquet(tmp_path / "a.parquet", row_group_size=8)
    frame.write_ipc(tmp_path / "a.arrow", compression="zstd")
    frame.write_ipc_stream(tmp_path / "a.arrows")
    for path in tmp_path.iterdir():
        assert_reads_as(path, "parquet" if path.suffix == ".parquet" else "arrow", rows)


@pytest.mark.parametrize("writer", ["pandas", "polars", "duckdb"])
def test_partition_folders(tmp_path, writer):
    import duckdb
    import polars as pl

    table, out = pa.table({"n": range(4), "city": ["a b", "a b", "é/x", "z"]}), tmp_path / "out"
    if writer == "pandas":
        table.to_pandas().to_parquet(out, partition_cols=["city"], index=False)
    elif writer == "polars":
        pl.from_arrow(table).write_parquet(out, partition_by="city")
    else:
        duckdb.from_arrow(table).write_parquet(str(out), partition_by=["city"])
    assert sorted(sp.open_dataset(out), key=lambda row: row["n"]) == table.to_pylist()


def test_a_filtered_frame_beside_a_whole_one(tmp_path):
    """pandas stores the index of the first as a column, and that of the second in the metadata."""
    frame = pa.table({"n": range(6)}).to_pandas()
    frame.iloc[[0, 1, 3]].to_parquet(tmp_path / "0.parquet")
    frame.to_parquet(tmp_path / "1.parquet")
    assert [row["n"] for row in sp.open_dataset(tmp_path)] == pq.read_table(tmp_path)[
        "n"
    ].to_pylist()


def test_a_delta_table_is_refused_but_for_its_current_files(tmp_path):
    import deltalake

    deltalake.write_deltalake(tmp_path, pa.table({"n": [1, 2, 3]}))
    (table := deltalake.DeltaTable(tmp_path)).delete("n = 2")
    with pytest.raises(sp.UsageError, match="is a Delta table"):
        sp.open_dataset(tmp_path)
    assert [row["n"] for row in sp.open_dataset(table.file_uris())] == [1, 3]


def ffmpeg(*arguments):
    command = ["ffmpeg", "-v", "error", "-nostdin", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.wav", "pcm_s16le"),
        ("a.wav", "pcm_s24le"),
        ("a.wav", "pcm_f32le"),
        ("a.wav", "pcm_mulaw"),
        ("a.flac", "flac"),
        ("a.mp3", "libmp3lame"),
        ("a.ogg", "libvorbis"),
        ("a.opus", "libopus"),
    ],
)
def test_audio_has_the_samples_that_ffmpeg_decodes(tmp_path, name, codec):
    ffmpeg("-f", "lavfi", "-i", "sine=440:r=48000:d=1", "-c:a", codec, path := tmp_path / name)
    expected = np.frombuffer(ffmpeg("-i", path, "-f", "f32le", "-"), np.float32)
    (found,) = sp.Audio()(path).numpy()
    assert len(found) == 48_000  # some releases of FFmpeg end a Vorbis file a block early
    np.testing.assert_allclose(found[:47_000], expected[:47_000], atol=2e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", "-c:v libx264 -g 6"),
        ("a.mp4", "-c:v libx264 -movflags frag_keyframe+empty_moov -g 6"),
        ("a.mov", "-c:v mjpeg"),
        ("a.mkv", "-c:v libx264"),
        ("a.webm", "-c:v libvpx-vp9 -deadline realtime"),
        ("a.avi", "-c:v mpeg4"),
    ],
)
def test_video_has_the_frames_that_ffmpeg_decodes(tmp_path, name, options):
    film = "color=s=64x48:r=10:d=2,geq=lum='16+10*N+X/4':cb=110:cr=140"
    ffmpeg("-f", "lavfi", "-i", film, *options.split(), path := tmp_path / name)
    raw = ffmpeg("-i", path, "-fps_mode", "passthrough", "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    expected = np.frombuffer(raw, np.uint8).reshape(-1, 48, 64, 3).astype(int)
    for start in (0, 13):
        found = sp.Clip(20 - start, start=start)(path).permute(0, 2, 3, 1).numpy()
        assert np.abs(found - expected[start:]).max() <= 4  # neighbouring frames differ by 11
