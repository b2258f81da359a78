"""Token files as Megatron and llm.c write them, and documents whose tokens are all distinct."""

import struct

import numpy as np

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}


def documents_of(lengths, dtype="int32"):
    return np.split(np.arange(1, sum(lengths) + 1).astype(dtype), np.cumsum(lengths)[:-1])


def write_megatron(path, tokens, lengths, bounds=None, modes=False):
    """Sequences of these `lengths`. `bounds` groups them into documents; by default one each."""
    lengths = np.asarray(lengths, "<i4")
    bounds = np.asarray(np.arange(len(lengths) + 1) if bounds is None else bounds, "<i8")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * tokens.itemsize
    head = struct.pack("<QBQQ", 1, CODES[tokens.dtype.name], len(lengths), len(bounds))
    parts = [b"MMIDIDX\0\0", head, lengths, offsets, bounds, bytes(len(lengths) * modes)]
    path.with_suffix(".idx").write_bytes(b"".join(map(bytes, parts)))
    tokens.tofile(path)
    return path


def write_llmc(path, tokens):
    kind = {"uint16": [20240520, 1], "uint32": [20240801, 7]}[tokens.dtype.name]
    header = np.pad(np.array([*kind, len(tokens)], "<i4"), (0, 253))
    path.write_bytes(header.tobytes() + tokens.tobytes())
    return path


def pieces_of(rows):
    """The tokens and labels of each piece of packed rows. Padding, of id 0, is left out."""
    for row in rows:
        cuts = np.flatnonzero(np.asarray(row["position_ids"]) == 0)[1:]
        parts = (
            np.split(np.asarray(row[n]), cuts) for n in ("input_ids", "position_ids", "labels")
        )
        for ids, positions, labels in zip(*parts, strict=True):
            assert positions.tolist() == list(range(len(ids))) and labels[0] == -100
            if ids.any():
                yield ids.tolist(), labels.tolist()
            else:
                assert (labels == -100).all()
