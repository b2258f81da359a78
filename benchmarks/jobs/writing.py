"""Writing and converting. An epoch writes the dataset, and reads its labels back."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import shardpipes as sp

from .job import Contenders, Epoch, Inputs, job
from .samples import in_memory
from .tables import parquet, texts


def _writing(inputs: Inputs, write: Callable[[Path], Any]) -> Epoch:
    """`write` fills a folder, and returns the labels that are in it."""

    def epoch() -> Any:
        with tempfile.TemporaryDirectory(dir=inputs.data) as folder:
            yield {"label": write(Path(folder))}

    return epoch


def _paged(inputs: Inputs, samples: Any) -> Epoch:
    def write(folder: Path) -> Any:
        sp.write_paged(samples, folder)
        return sp.list_shards(folder).read_paged(["label"]).batch(inputs.count).peek()["label"]

    return _writing(inputs, write)


@job(20_000, "`datasets`")
def write_samples(inputs: Inputs) -> Contenders:
    from datasets.arrow_writer import ArrowWriter

    dataset = in_memory(inputs.count)

    def write(folder: Path) -> Any:
        with ArrowWriter(path=f"{folder}/0.arrow") as writer:  # what `from_generator` runs
            for index in range(len(dataset)):
                writer.write(dataset[index])
            writer.finalize()
        return pa.ipc.open_stream(pa.memory_map(f"{folder}/0.arrow")).read_all()["label"].to_numpy()

    return Contenders(_writing(inputs, write), _paged(inputs, dataset))


@job(20_000, "pyarrow, to Parquet")
def convert_parquet(inputs: Inputs) -> Contenders:
    source = parquet(inputs, "texts", lambda count: {"text": texts(count)})

    def write(folder: Path) -> Any:
        file = pq.ParquetFile(source / "0.parquet")
        with pq.ParquetWriter(folder / "0.parquet", file.schema_arrow) as writer:
            for batch in file.iter_batches(use_threads=False):
                writer.write_batch(batch)
        return pq.read_table(folder / "0.parquet", columns=["label"])["label"].to_numpy()

    return Contenders(
        _writing(inputs, write), _paged(inputs, sp.list_shards(source).read_parquet())
    )
