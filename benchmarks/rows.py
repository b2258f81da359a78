"""What is run beside what, and which ratios are reported."""

from dataclasses import dataclass, field
from typing import Any, Literal

from .robot import POLICIES

Setting = dict[str, Any]

# How each kind of prepared folder is written: `module.function` in contenders/, and its keywords.
STORES: dict[str, tuple[str, Setting]] = {
    "npy": ("plain.write_npy", {}),
    "files": ("plain.write_files", {}),
    "files-encoded": ("plain.write_files", {"encode": True}),
    "tar": ("plain.write_tar", {}),
    "tar-encoded": ("plain.write_tar", {"encode": True}),
    "paged": ("ours.write", {}),
    "paged-encoded": ("ours.write", {"encode": True, "workers": 2}),
    "paged-raw": ("ours.write", {"raw": True, "workers": 2}),
    "videos": ("video.write", {}),
    "videos-encoded": ("video.write", {"encode": True}),
    "paged-videos": ("ours.write_videos", {"source": "videos"}),
    "paged-videos-encoded": ("ours.write_videos", {"source": "videos-encoded"}),
    "flac": ("sounds.write_files", {}),
    "tar-flac": ("sounds.write_tar", {}),
    "beton": ("ffcv.write", {}),
    "beton-raw": ("ffcv.write", {"raw": True}),
    "turbo": ("turboloader.write", {}),
    "turbo-encoded": ("turboloader.write", {"encode": True}),
    "turbo-raw": ("turboloader.write", {"raw": True}),
    "mds": ("streaming.write", {}),
    "litdata": ("litdata.write", {}),
    "lerobot": ("lerobot.write", {}),
    "paged-columns": ("ours.write_columns", {}),
    "parquet": ("hugging_face.write", {}),
    "parquet-older": ("hugging_face.write", {"older": True}),
    "parquet-snappy": ("hugging_face.write", {"older": True, "large": True}),
}
_OWN = ("ours.", "sounds.", "plain.", "hugging_face.")


@dataclass(frozen=True)
class Contender:
    name: str
    job: str
    store: str | None
    settings: list[Setting] = field(default_factory=lambda: [{}])
    """The fastest of these is found once for each machine."""
    limit: bool = False
    """A bound on what loaders can do, which delivers no samples."""

    @property
    def ours(self) -> bool:
        return self.job.startswith("ours.")

    @property
    def needs_peers(self) -> bool:
        jobs = [self.job, *([STORES[self.store][0]] if self.store else [])]
        return "decoder" in self.settings[0] or not all(job.startswith(_OWN) for job in jobs)


@dataclass(frozen=True)
class Comparison:
    """`ours` is set against the fastest of `rivals`."""

    ours: str
    rivals: list[str]


@dataclass(frozen=True)
class Row:
    name: str
    workload: str
    mode: Literal["stream", "cold", "write", "first", "memory"]
    contenders: list[Contender]
    comparisons: list[Comparison]
    busy: int = 0
    """How many other processes keep a core busy meanwhile."""


PAGED, WORKERS, NPY = "ours, paged", "ours, paged, 2 workers", "ours, npy"
TAR, MDS, BETON = "ours, tar", "ours, MDS", "ours, beton"
TAKE, MAP_STYLE, READ = "np.take limit", "map-style, 2 workers", "sequential read"
PHOTO_PEERS = ["DALI", "WebDataset", "Streaming", "LitData", "TurboLoader", "torchvision"]
ARRAY_PEERS = ["FFCV", "DALI", "WebDataset", "Streaming", "LitData", "SPDL"]
ARRAY_PEERS += [MAP_STYLE, "map-style, no workers", "fancy index"]


def _ours(name: str, store: str, **setting: Any) -> Contender:
    return Contender(name, "ours.load", store, [{"reader": store.split("-")[0], **setting}])


def _each(key: str, *values: Any, **fixed: Any) -> list[Setting]:
    return [{key: value, **fixed} for value in values]


_DALI = [*_each("threads", 2, 3, antialias=False), {"threads": 2, "antialias": True}]
_ENCODED = [_ours(PAGED, "paged-encoded"), _ours(WORKERS, "paged-encoded", workers=2)]


def _each_against_each(ours: list[Contender], peers: list[Contender]) -> list[Comparison]:
    return [Comparison(each.name, [peer.name]) for peer in peers for each in ours]


def _photos() -> list[Row]:
    torch = [*_each("workers", 2, 3, decoder="torchvision"), {"workers": 2, "decoder": "pillow"}]
    turbo = _each("output_format", "pytorch", "numpy")
    peers = [
        Contender("FFCV", "ffcv.load", "beton", _each("threads", 2, 4)),
        Contender("DALI", "dali.load", "tar-encoded", _DALI),
        Contender("TurboLoader", "turboloader.load", "turbo-encoded", turbo),
    ]
    untouched = [
        _ours(PAGED, "paged"),
        _ours(TAR, "tar"),
        _ours(MDS, "mds"),
        Contender("DALI", "dali.load", "tar", _DALI),
        Contender("TurboLoader", "turboloader.load", "turbo", turbo),
        Contender("WebDataset", "webdataset.load", "tar", torch),
        Contender("Streaming", "streaming.load", "mds", torch),
        Contender("LitData", "litdata.load", "litdata", torch),
        Contender("torchvision", "plain.map_style", "files", torch),
    ]
    encoded = [*_ENCODED, _ours(BETON, "beton"), *peers]
    compared = [*_each_against_each(_ENCODED, peers), Comparison(BETON, ["FFCV"])]
    ahead = [Comparison(ours, PHOTO_PEERS) for ours in (PAGED, TAR)]
    own_loaders = [Comparison(TAR, ["WebDataset"]), Comparison(MDS, ["Streaming"])]
    return [
        Row("photos", "photos", "stream", encoded, compared),
        Row("untouched", "photos", "stream", untouched, ahead + own_loaders),
    ]


def _recipes() -> list[Row]:
    def row(name: str, *peers: Contender) -> Row:
        return Row(
            name, name, "stream", [*_ENCODED, *peers], _each_against_each(_ENCODED, [*peers])
        )

    def map_style(name: str, settings: list[Setting]) -> Contender:
        return Contender(name, "plain.map_style", "files-encoded", settings)

    pillow = _each("workers", 2, 3, decoder="pillow")
    torch = map_style("torchvision", [*pillow, {"workers": 2, "decoder": "torchvision"}])
    views = [*_each("once", True, False, threads=2, antialias=False), {"threads": 2, "once": True}]
    return [
        row("randaugment", torch, Contender("DALI", "dali.load", "tar-encoded", _DALI)),
        row("simclr", torch, Contender("DALI", "dali.load", "tar-encoded", views)),
        row("dino", torch, Contender("DALI", "dali.load", "tar-encoded", views)),
        row("timm", map_style("timm", pillow)),
    ]


def _pixels() -> Row:
    ours = [_ours(PAGED, "paged-raw"), _ours(WORKERS, "paged-raw", workers=2)]
    ours.append(_ours(BETON, "beton-raw"))
    turbo = [*_each("dtype", "float16", "float32", channels_last=True), {"dtype": "float16"}]
    peers = [
        Contender("FFCV", "ffcv.load", "beton-raw", _each("threads", 2, 4)),
        Contender("TurboLoader", "turboloader.load", "turbo-raw", turbo),
    ]
    return Row("pixels", "photos", "stream", ours + peers, _each_against_each(ours, peers))


def _clips() -> list[Row]:
    def peers(store: str, suffix: str = "") -> list[Contender]:
        settings = [{"native": native, "workers": n} for native in (True, False) for n in (2, 3)]
        return [
            Contender(
                name + suffix,
                "video.load",
                store,
                [{"decoder": name.lower(), **s} for s in settings],
            )
            for name in ("torchcodec", "PyAV")
        ]

    def row(name: str, store: str, *groups: list[Contender]) -> Row:
        ours = [_ours(PAGED, store), _ours(WORKERS, store, workers=2)]
        compared = [Comparison(o.name, [p.name for p in group]) for group in groups for o in ours]
        return Row(
            name, "clips", "stream", [*(p for group in groups for p in group), *ours], compared
        )

    on_ours = peers("videos-encoded", ", on our files")
    return [
        row("clips", "paged-videos", peers("videos")),
        row("clips-stored", "paged-videos-encoded", peers("videos"), on_ours),
    ]


def _cores() -> list[Row]:
    ffcv = [{"threads": 2, "parallel": True}, {"threads": 1, "parallel": False}]
    alone = _ours("ours, one thread", "paged", ranks=2)
    own = _ours("ours, pipe.loader(2)", "paged", workers=2, stock=False)
    ours = [_ours(PAGED, "paged"), _ours(WORKERS, "paged", workers=2), own]
    contenders = [*ours, alone, Contender("FFCV", "ffcv.load", "beton", ffcv)]
    compared = [*_each_against_each(ours, contenders[-1:]), Comparison(PAGED, [alone.name])]
    return [
        Row(name, "records", "stream", contenders, compared, busy)
        for busy, name in enumerate(["cores-idle", "cores-busy"])
    ]


def _arrays() -> list[Row]:
    workers = _each("workers", 2, 0)
    ffcv = [{"threads": 2, "parallel": True}, {"threads": 1, "parallel": False}]
    litdata = [*workers, {"workers": 2, "windows": True}]
    rivals = [
        Contender(TAKE, "plain.take_limit", "npy", [{"threads": 2}], limit=True),
        Contender(MAP_STYLE, "plain.map_style", "npy", [{"workers": 2}]),
        Contender("map-style, no workers", "plain.map_style", "npy", [{"workers": 0}]),
        Contender("fancy index", "plain.fancy_index", "npy"),
        Contender("FFCV", "ffcv.load", "beton", ffcv),
        Contender("DALI", "dali.load", "tar", _each("threads", 2, 1)),
        Contender("WebDataset", "webdataset.load", "tar", workers),
        Contender("Streaming", "streaming.load", "mds", workers),
        Contender("LitData", "litdata.load", "litdata", litdata),
        Contender("SPDL", "spdl.load", "npy", _each("threads", 2, 3)),
    ]
    paged, npy = _ours(PAGED, "paged"), _ours(NPY, "npy")
    stock = _ours(WORKERS, "paged", workers=2)
    formats = [_ours(BETON, "beton"), _ours(MDS, "mds"), _ours(TAR, "tar")]
    small = [
        Comparison(PAGED, ["FFCV"]),
        Comparison(WORKERS, ["FFCV"]),
        Comparison(WORKERS, [MAP_STYLE]),
        Comparison(PAGED, ARRAY_PEERS),
        Comparison(BETON, ["FFCV"]),
        Comparison(MDS, ["Streaming"]),
        Comparison(TAR, ["WebDataset"]),
    ]
    large = [Comparison(ours, [TAKE]) for ours in (PAGED, NPY)]
    large += [Comparison(ours, ARRAY_PEERS) for ours in (PAGED, NPY)]
    latents = [*large, Comparison(WORKERS, [MAP_STYLE])]
    return [
        Row("records", "records", "stream", [paged, stock, *formats, *rivals], small),
        Row("latents", "latents", "stream", [paged, npy, stock, *rivals], latents),
        Row("volumes", "volumes", "stream", [paged, npy, *rivals], large),
    ]


def _robot(policy: str) -> Row:
    ours = [
        Contender("ours", "ours.load_robot", "lerobot"),
        Contender("ours, 2 workers", "ours.load_robot", "lerobot", [{"workers": 2}]),
    ]
    settings = [*_each("workers", 2, 3, 0, backend="torchcodec"), {"workers": 2, "backend": "pyav"}]
    peer = Contender("LeRobot", "lerobot.load", "lerobot", settings)
    return Row(policy, policy, "stream", [*ours, peer], _each_against_each(ours, [peer]))


def _flac(name: str) -> Row:
    workers = _each("workers", 2, 3)
    peers = [
        Contender("soundfile by hand", "sounds.by_hand", "flac", workers),
        Contender("WebDataset", "webdataset.load_sounds", "tar-flac", workers),
    ]
    ours = [
        Contender(TAR, "ours.load_sounds", "tar-flac"),
        Contender(f"{TAR}, 2 workers", "ours.load_sounds", "tar-flac", [{"workers": 2}]),
    ]
    return Row(name, name, "stream", ours + peers, _each_against_each(ours, peers))


def _parquet(layout: str) -> list[Row]:
    """On the files of today's `datasets`, or with "-older" on those of an older release."""
    store, name = f"parquet{layout}", "ours, Parquet"
    ours = [
        _ours(name, store),
        Contender(f"{name}, empty cache", "ours.load_anew", store, [{"reader": "parquet"}]),
    ]

    def row(workload: str, ours: list[Contender], peers: list[Contender]) -> Row:
        best = [Comparison(each.name, [peer.name for peer in peers]) for each in ours]
        return Row(f"{store}-{workload}", workload, "stream", ours + peers, best)

    def datasets(streaming: bool, settings: list[Setting]) -> Contender:
        title = f"datasets, {'streaming' if streaming else 'map-style'}"
        return Contender(
            title, "hugging_face.load", store, [{**s, "streaming": streaming} for s in settings]
        )

    torch = [*_each("workers", 2, 3, decoder="torchvision"), {"workers": 2, "decoder": "pillow"}]
    peers = [datasets(False, torch), datasets(True, [torch[0], torch[2]])]
    photos = row("photos", [*ours, _ours(f"{name}, 2 workers", store, workers=2)], peers)
    photos.contenders.append(_ours(PAGED, "paged"))
    photos.comparisons.extend(Comparison(each.name, [PAGED]) for each in ours)
    if not layout:
        photos.contenders.append(Contender("LitData", "litdata.load", "litdata", torch))
        photos.comparisons.append(Comparison(name, ["LitData"]))
    threads = _each("threads", True, False)
    loop = Contender("pyarrow loop", "hugging_face.pyarrow_loop", store, threads)
    return [
        photos,
        row("columns", [*ours, _ours(PAGED, "paged-columns")], [loop]),
        row("texts", ours, [datasets(True, [{"arrow": True}, *_each("workers", 0, 2)])]),
    ]


def _memory(workload: str, *stores: str) -> Row:
    """Row groups of 100 MB and 8 workers."""
    setting = {"reader": "parquet", "workers": 8}
    contenders = [Contender(f"ours, {s}", "ours.load_uncached", s, [setting]) for s in stores]
    return Row(f"memory-{workload}", workload, "memory", contenders, [])


def _cold(workload: str) -> Row:
    """Photos stay undecoded here, since decoding them is slower than any disk."""
    read = Contender(READ, "plain.sequential_read", "paged", limit=True)
    contenders = [_ours(PAGED, "paged", decode=False), read]
    return Row(f"cold-{workload}", workload, "cold", contenders, [Comparison(PAGED, [READ])])


def _writing() -> list[Row]:
    def row(name: str, workload: str, ours: list[Setting], peers: list[Contender]) -> Row:
        contenders = [Contender(PAGED, "ours.write", None, ours), *peers]
        return Row(
            name, workload, "write", contenders, [Comparison(PAGED, [p.name for p in peers])]
        )

    ffcv = Contender("FFCV", "ffcv.write", None, _each("workers", 2, 1))
    mds = Contender("Streaming", "streaming.write", None)
    litdata = Contender("LitData", "litdata.write", None)
    tar = Contender("WebDataset", "webdataset.write", None)
    return [
        row("write-encoded", "photos", [{"encode": True, "workers": 2}], [ffcv]),
        row("write-untouched", "photos", _each("workers", 0, 2), [mds, litdata, tar]),
        row("write-records", "records", _each("workers", 0, 2), [ffcv, mds, litdata]),
    ]


def _first(workload: str) -> Row:
    store = "paged-encoded" if workload == "photos" else "paged"
    contenders = [_ours(PAGED, store), _ours(WORKERS, store, workers=2)]
    return Row(f"first-{workload}", workload, "first", contenders, [])


_ALL_FOUR = ("photos", "records", "latents", "volumes")
ROWS = [*_photos(), *_recipes(), _pixels(), *_clips(), *_arrays(), *_cores()]
ROWS += map(_robot, POLICIES)
ROWS += [_flac("flac-44k"), _flac("flac-16k")]
ROWS += [*map(_cold, _ALL_FOUR), *_writing(), *map(_first, _ALL_FOUR)]
ROWS += [*_parquet(""), *_parquet("-older"), _memory("photos", "parquet", "parquet-snappy")]
ROWS += [_memory(workload, "parquet") for workload in ("columns", "wide", "texts")]
