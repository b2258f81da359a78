"""The one place that knows the inner names which several tests need."""

import importlib

LIMITS = {
    "dali_budget": "formats.tar.catalog._DALI_BUDGET",
    "doctor_crop_seconds": "cli.doctor._TRIAL_SECONDS",
    "doctor_read_seconds": "cli.doctor_files._SECONDS",
    "held_read_bytes": "storage.read_buffers.HELD_BYTES",
    "inventory_rows": "checkpoints.inventory.ROWS",
    "join_timeout": "_util.background.JOIN_TIMEOUT",
    "jsonl_line_bytes": "formats.jsonl.lines.MAX_LINE",
    "most_dropped": "stages.functions._MOST_DROPPED",
    "npy_block_bytes": "writing.npy._BLOCK_BYTES",
    "pack_few_pieces": "stages.packing._FEW",
    "pack_group_rows": "stages.packing._GROUP_ROWS",
    "pack_section": "stages.packing._SECTION",
    "pack_uncached": "stages.packing._UNCACHED",
    "paged_examples": "formats.paged.columns._EXAMPLES",
    "paged_small_field": "formats.paged.columns._SMALL_FIELD",
    "parquet_block_rows": "formats.arrow.panels._BLOCK_ROWS",
    "parquet_large_bytes": "formats.arrow.groups._LARGE_BYTES",
    "parquet_piece_bytes": "formats.arrow.parquet._PIECE_BYTES",
    "read_ahead_window": "core.readahead._LONGEST_WINDOW",
    "segment_rows": "stages.segments.ROWS",
    "table_scan_bytes": "core.tables._SCAN_BYTES",
    "tar_file_cost": "formats.tar.catalog._FILE_COST",
    "tar_local_gaps": "formats.tar.gaps._LOCAL_GAPS",
    "tar_scan_budget": "formats.tar.catalog._SCAN_BUDGET",
    "token_scan_bytes": "formats.tokens.markers._SCAN_BYTES",
    "unpacked_bytes": "codecs.extensions.MAX_UNPACKED_BYTES",
    "video_frames": "codecs.video.containers.MAX_FRAMES",
    "where_part": "stages.where._PART",
    "where_whole": "stages.where._WHOLE",
}


def set_limits(monkeypatch, **values):
    """Change limits, so that small inputs take the paths of large ones."""
    for limit, value in values.items():
        module, _, name = LIMITS[limit].rpartition(".")
        monkeypatch.setattr(importlib.import_module(f"shardpipes.{module}"), name, value)


def dataset_of(reader):
    """The `extend.Dataset` behind a pipe that ends in its reader."""
    return reader._chain.dataset


def kinds(reader):
    return {name: column.spec.kind for name, column in dataset_of(reader).columns.items()}
