"""Writers of tar, MDS and beton files for cases that peer_files lacks, and tools for fuzzing."""

import bz2
import gzip
import hashlib
import io
import json
import os
import resource
import struct
import tarfile

import numpy as np

SCALE = int(os.environ.get("FUZZ_SCALE", 1))


def tar_bytes(members, format=tarfile.USTAR_FORMAT):
    """An archive of (name, bytes) pairs and of TarInfo objects without data."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size = len(member[1])
                archive.addfile(info, io.BytesIO(member[1]))
    return out.getvalue()


def make_tar(path, members, format=tarfile.USTAR_FORMAT):
    path.write_bytes(tar_bytes(members, format))
    return path


def numbered(numbers):
    """The members of samples whose values tell their number."""
    return [
        member
        for n in numbers
        for member in ((f"{n:05d}.cls", b"%d" % n), (f"{n:05d}.txt", b"text %d" % n))
    ]


def dali_index(tar):
    """Write beside `tar` what wds2idx would."""
    lines, last = [], None
    with tarfile.open(tar) as archive:
        for info in archive:
            dot = info.name.find(".", info.name.rfind("/") + 1)
            if info.name[:dot] != last:
                lines.append([])
            last, extension = info.name[:dot], info.name[dot + 1 :]
            lines[-1].append(f"{extension} {info.offset_data} {info.size} {info.name}")
    path = tar.with_suffix(".idx")
    path.write_text("".join([f"v1.2 {len(lines)}\n", *(" ".join(line) + "\n" for line in lines)]))
    return path


def compress(codec, data):
    if codec in ("gz", "bz2"):
        return gzip.compress(data, mtime=0) if codec == "gz" else bz2.compress(data)
    import cramjam

    if codec == "snappy":
        return bytes(cramjam.snappy.compress_raw(data))
    return bytes({"br": cramjam.brotli, "zstd": cramjam.zstd}[codec].compress(data, 3))


def make_mds(folder, columns, shards, compression=None, hashes=()):
    """`columns` maps names to (encoding, size). Each shard is a list of rows of encoded values."""
    folder.mkdir(parents=True, exist_ok=True)
    sizes = [size for _, size in columns.values()]
    entries = []
    for number, rows in enumerate(shards):
        samples = [
            b"".join(struct.pack("<I", len(v)) for v, s in zip(row, sizes, strict=True) if not s)
            + b"".join(row)
            for row in rows
        ]
        offsets = np.cumsum([4 * len(rows) + 10, *map(len, samples)]).astype("<u4")
        data = struct.pack("<I", len(rows)) + offsets.tobytes() + b"{}" + b"".join(samples)
        name = f"shard.{number:05d}.mds"
        entry = {"format": "mds", "version": 2, "samples": len(rows), "compression": compression}
        entry |= {"column_names": list(columns), "column_sizes": sizes, "zip_data": None}
        entry["column_encodings"] = [encoding for encoding, _ in columns.values()]
        entry["raw_data"] = _file_entry(name, data, hashes)
        if compression:
            codec = compression.partition(":")[0]
            name, data = f"{name}.{codec}", compress(codec, data)
            entry["zip_data"] = _file_entry(name, data, hashes)
        (folder / name).write_bytes(data)
        entries.append(entry)
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": entries}))
    return folder


def _file_entry(name, data, hashes):
    digests = {algorithm: hashlib.new(algorithm, data).hexdigest() for algorithm in hashes}
    return {"basename": name, "bytes": len(data), "hashes": digests}


def numbered_mds(folder, counts, **options):
    starts = np.cumsum([0, *counts]).tolist()
    shards = [
        [(struct.pack("<q", n), b"text %d" % n) for n in range(start, start + count)]
        for start, count in zip(starts, counts, strict=False)
    ]
    return make_mds(folder, {"id": ("int", 8), "text": ("str", None)}, shards, **options)


def beton_sample(n):
    """Odd samples stand in for JPEGs, whose bytes no reader looks into."""
    image = b"jpeg %d" % n * (1 + n % 5) if n % 2 else np.full((1 + n % 3, 2, 3), n % 256, np.uint8)
    array = np.arange(n, n + 6, dtype=np.int32).reshape(2, 3)
    return {"image": image, "blob": b"b" * (n % 4), "label": n, "meta": {"n": n}, "array": array}


def make_beton(path, numbers, page=512, writers=3):
    """A beton of `beton_sample`s, with small pages that several writers fill in turn."""
    descr = b'[["", "<i4"]]'
    arguments = struct.pack("<33Q", 2, 3, *[0] * 30, len(descr)) + descr
    fields = [(2, b"image", b""), (3, b"blob", b""), (1, b"label", b""), (5, b"meta", b"")]
    described = b"".join(struct.pack("<B16s1024s", *f) for f in [*fields, (4, b"array", arguments)])
    row = struct.Struct("<BHHQQQ3xqQQQ")
    first_page = -(-(24 + len(described) + len(numbers) * row.size) // page) * page
    pages, rows = [], []
    current, allocations = [None] * writers, [[] for _ in range(writers)]
    for index, n in enumerate(numbers):
        sample, writer = beton_sample(n), index // 4 % writers
        image = sample["image"]
        meta = json.dumps(sample["meta"]).encode() + b"\0"
        values = [bytes(image), sample["blob"], meta, sample["array"].tobytes()]
        if current[writer] is None or len(pages[current[writer]]) + sum(map(len, values)) > page:
            current[writer] = len(pages)
            pages.append(bytearray())
        at = []
        for value in values:
            at.append(first_page + current[writer] * page + len(pages[current[writer]]))
            pages[current[writer]] += value
            allocations[writer].append(struct.pack("<3Q", index, at[-1], len(value)))
        picture = (0, 8, 8) if isinstance(image, bytes) else (1, image.shape[1], image.shape[0])
        rows.append(row.pack(*picture, *at[:2], len(values[1]), n, at[2], len(meta), at[3]))
    header = struct.pack("<HHIQQ", 2, 5, page, len(numbers), first_page + len(pages) * page)
    head = (header + described + b"".join(rows)).ljust(first_page, b"\0")
    table = b"".join(entry for entries in allocations for entry in entries)
    path.write_bytes(head + b"".join(data.ljust(page, b"\0") for data in pages) + table)
    return path


def mutated(data, rng, places=None):
    """`data` with a flipped bit, an extreme number or a cut, at one of `places` if given."""
    data = bytearray(data)
    at = int(rng.integers(len(data)) if places is None else rng.choice(places))
    choice = rng.integers(5)
    if choice == 0:
        return bytes(data[:at])
    if choice <= 2:
        data[at] ^= 1 << int(rng.integers(8))
    else:
        fill = [b"\xff", b"\0", b"\x7f", b"7", b"\x80"][rng.integers(5)]
        width = min(int(rng.choice([1, 2, 4, 8])), len(data) - at)
        data[at : at + width] = fill * width
    return bytes(data)


def replace(path, data):
    path.unlink(missing_ok=True)  # an earlier round may still map the old file
    path.write_bytes(data)


def cap_memory():
    """A fixture under which asking for another gigabyte fails."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + (1 << 30), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, limits)
