import gzip
import io
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
from PIL import Image
from support.internals import set_limits
from support.peer_writers import make_tar

from shardpipes import Array, DataError, FullImage, UsageError, from_iterable, list_shards

TABLE = np.arange(12, dtype=np.float32).reshape(3, 4)


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def decoder_for(name, **options):
    """What `decode()` does to a field of this name, in a pipe that a worker has unpickled."""

    def decode(value):
        pipe = from_iterable([{name: value}]).decode(**options)
        return pickle.loads(pickle.dumps(pipe)).peek()[name]

    return decode


def npy_claiming(shape, descr="<f4"):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    return written(lambda file: np.lib.format.write_array_header_1_0(file, header))


@pytest.mark.parametrize(
    ("extension", "value"),
    [
        *[(extension, "naïve") for extension in ["txt", "text", "transcript"]],
        *[(extension, -17) for extension in ["cls", "cls2", "index", "inx", "id"]],
        *[(extension, {"a": [1, None]}) for extension in ["json", "jsn", "mp", "pyd", "pickle"]],
        ("npy", TABLE),
        ("npy", TABLE.T),
        ("npy", TABLE[:0]),
        ("npz", {"a": TABLE, "b": np.arange(3)}),
        ("ten", [TABLE]),
        ("pth", {"a": 3}),
    ],
)
def test_decoders_agree_with_webdataset(extension, value, tmp_path):
    webdataset = pytest.importorskip("webdataset")
    if extension == "mp":
        pytest.importorskip("msgpack")
    data = bytes(webdataset.writer.default_handlers[extension](value))
    decoder = decoder_for(f"x.{extension}", allow_pickle=True)
    theirs = webdataset.autodecode.basichandlers(extension, data)
    make_tar(tmp_path / "a.tar", [(f"a.{extension}", data)])
    stored = list_shards(tmp_path).read_tar().decode(allow_pickle=True).peek()[extension]
    for ours in [decoder(data), stored]:
        np.testing.assert_equal(ours, theirs)
        assert type(ours) is type(theirs)


def test_the_last_extension_decides():
    png = written(lambda file: Image.new("RGB", (4, 2)).save(file, "png"))
    for name in ["image", "jpg", "left.JPEG", "json.png", "webp"]:
        assert torch.equal(decoder_for(name)(png), FullImage()(png))
    assert decoder_for("jpg.json")(b"[1]") == [1]
    assert decoder_for("mp4")(png) == decoder_for("")(png) == png


def test_gzip_is_undone_before_the_extension_under_it_decides():
    decoder = decoder_for("a.json.gz")
    assert decoder(gzip.compress(b"[1]")) == [1]
    for name in ["gz", "nii.gz", "pkl.gz", "json.gz.gz"]:
        assert decoder_for(name)(gzip.compress(b"[1]")) == b"[1]"
    with pytest.raises(DataError, match=r"not valid \.json\.gz"):
        decoder(gzip.compress(b"[1]")[:-3])


def test_nothing_is_unpickled_unless_allowed():
    for extension in ["pkl", "pickle", "pyd", "pth"]:
        assert decoder_for(extension)(pickle.dumps(1)) == pickle.dumps(1)
    objects = np.array([{}], object)
    for extension, save in [("npy", np.save), ("npz", np.savez)]:
        with pytest.raises(DataError, match="allow_pickle"):
            decoder_for(extension)(written(lambda file, save=save: save(file, objects)))


def test_arrays_are_writable():
    assert decoder_for("npy")(written(lambda file: np.save(file, TABLE))).flags.writeable


@pytest.mark.parametrize(
    ("extension", "data"),
    [
        ("txt", b"\xff"),
        ("cls", b"cat"),
        ("cls", b"9" * 100_000),
        ("json", b"[" * 200_000),
        ("npy", b""),
        ("npy", npy_claiming((1 << 40,))),
        ("npy", npy_claiming((1 << 40,), "|V0")),
        ("npy", npy_claiming((-1, -(1 << 40)))),
        ("npz", b"PK"),
    ],
    ids=range(9),
)
def test_bad_data_is_a_data_error(extension, data):
    with pytest.raises(DataError, match=f"not valid .{extension}"):
        decoder_for(extension)(data)


def test_archives_unpack_within_a_limit(monkeypatch):
    set_limits(monkeypatch, unpacked_bytes=1000)
    with pytest.raises(DataError, match="more than 1,000 bytes"):
        decoder_for("npz")(written(lambda file: np.savez_compressed(file, np.zeros(1000))))
    with pytest.raises(DataError, match="more than 1,000 bytes"):
        decoder_for("gz")(gzip.compress(bytes(1001)))
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.npy", b"")
    with pytest.raises(DataError, match="deflated"):
        decoder_for("npz")(file.getvalue())


@pytest.mark.parametrize("shape", [(3, 4), (-1, 4), [3, -1]])
@pytest.mark.parametrize("dtype", ["float32", np.float32, torch.float32, ">f4"])
def test_array_turns_bytes_into_a_writable_array(dtype, shape):
    decoder = pickle.loads(pickle.dumps(Array(dtype, shape)))
    data = TABLE.astype(decoder.dtype).tobytes()
    for source in [data, np.frombuffer(data, np.uint8)]:
        array = decoder(source)
        assert np.array_equal(array, TABLE) and array.flags.writeable and array.dtype.isnative


def test_array_knows_bfloat16():
    decoder = Array(torch.bfloat16, 12)
    assert decoder == Array("bfloat16", (12,)) and repr(decoder) == "Array('bfloat16', (12,))"
    assert np.array_equal(decoder(TABLE.astype(ml_dtypes.bfloat16).tobytes()), TABLE.ravel())


def test_array_refuses_wrong_arguments_and_wrong_data():
    for arguments in [("O", 1), ("real", 1), (None, 1), ("S", 1), ("u1", (-1, -1)), ("u1", 1.5)]:
        with pytest.raises(UsageError):
            Array(*arguments)
    for data in [b"1234567", b"1234", 8, "12345678"]:
        with pytest.raises(DataError):
            Array("int32", (-1, 2))(data)
