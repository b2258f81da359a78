"""The protocol that all decoders share, as someone outside uses it."""

import errno
import threading

import numpy as np
import pytest
import torch
from support.chains import run
from support.photos import photo

import shardpipes as sp
from shardpipes.extend import Decoder, FieldSpec


class Excerpt(Decoder):
    spec = FieldSpec(np.dtype("int16"), (2, 4))

    def __init__(self):
        self.outs, self.threads = [], set()

    def decode(self, source, key, out=None):
        assert type(source) is bytes
        self.outs.append(out)
        self.threads.add(threading.get_ident())
        start = key % (len(source) - 8)
        out[...] = np.frombuffer(source, np.uint8, 8, start).reshape(2, 4)
        return out


@pytest.fixture
def sounds(tmp_path):
    sp.write_paged([{"sound": bytes(range(n, n + 99)), "n": n} for n in range(12)], tmp_path)
    return sp.list_shards(tmp_path).read_paged()


@pytest.mark.parametrize("on_error", ["raise", "replace"])
def test_results_of_one_shape_are_decoded_in_the_batch(sounds, on_error):
    decoder = Excerpt()
    batch = sounds.decode({"sound": decoder}, threads=4, on_error=on_error).batch(6).peek()["sound"]
    assert [out.ctypes.data for out in decoder.outs] == [row.data_ptr() for row in batch]
    assert len(decoder.threads) == 1


def test_every_route_gives_the_same_draws_and_each_epoch_new_ones(sounds):
    routes = [sounds, sounds.map(dict), sounds.filter(len)]
    pipes = [route.decode({"sound": Excerpt()}).batch(5) for route in routes]
    first = [run(pipe) for pipe in pipes]
    assert first[0] == first[1] == first[2]
    assert run(pipes[0]) != first[0]


def test_a_decoder_that_releases_the_gil_runs_on_threads(sounds):
    meeting = threading.Barrier(2, timeout=10)

    class Meeting(Excerpt):
        releases_gil = True

        def decode(self, source, key, out=None):
            meeting.wait()
            return super().decode(source, key, out)

    assert len(run(sounds.decode({"sound": Meeting()}, threads=2).batch(6))) == 2


def returning(fn, spec=Decoder.spec):
    return type("Own", (Decoder,), {"spec": spec, "decode": lambda _, s, key, out=None: fn(s)})()


def test_a_result_that_is_not_out_is_copied_but_never_cast_or_broadcast(sounds):
    spec = FieldSpec(np.int64, ())
    for route in [sounds, sounds.map(dict)]:
        batch = route.decode({"sound": returning(min, spec)}).batch(4).peek()
        assert batch["sound"].tolist() == [0, 1, 2, 3]
    for wrong in [None, np.zeros(1, np.int16), np.zeros((2, 4))]:
        decoded = sounds.decode({"sound": returning(lambda _, w=wrong: w, Excerpt.spec)})
        for pipe in [decoded, decoded.batch(2)]:
            with pytest.raises(sp.DataError, match=r"sample 0.*spec says int16 of shape \(2, 4\)"):
                pipe.peek()


def test_lists_and_4d_arrays_reach_a_decoder_whole_and_dicts_are_batched():
    decoder = returning(lambda source: {"count": len(source)})
    samples = sp.from_iterable([{"x": [b"a", b"b"]}, {"x": np.zeros((5, 2, 2, 3), np.uint8)}])
    assert samples.decode({"x": decoder}).batch(2).peek()["x"]["count"].tolist() == [2, 5]


@pytest.mark.parametrize("on_error", ["raise", "replace"])
def test_a_dict_of_specs_is_decoded_in_the_batch(sounds, on_error):
    outs = []

    class Pair(Decoder):
        channels_last = True

        def __init__(self):
            self.spec = {"image": FieldSpec("uint8", (2, 4, 3)), "range": FieldSpec("int64", (2,))}

        def decode(self, source, key, out=None):
            if on_error == "replace" and source[0] == 1:
                raise sp.DataError("bad")
            outs.append(out)
            out["image"][...] = source[0]
            return {"image": out["image"], "range": np.array([source[0], source[-1]])}

    for route in [sounds.map(dict), sounds]:
        outs.clear()
        batch = route.decode({"sound": Pair()}, on_error=on_error).batch(4).peek()
        images, ranges = batch["sound"]["image"], batch["sound"]["range"]
        assert images.shape == (4, 3, 2, 4) and images[:, 0, 0, 0].tolist() == batch["n"].tolist()
        assert ranges.tolist() == [[n, n + 98] for n in batch["n"].tolist()]
    assert outs[0]["image"].ctypes.data == images.data_ptr()
    with pytest.raises(sp.DataError, match=r"returned \['image'\], but its spec says"):
        returning(lambda _: {"image": 0}, Pair().spec)(b"")


def test_ragged_results_are_always_a_list(sounds):
    decoder = returning(lambda _: np.zeros(3), FieldSpec(ragged=True))
    for route in [sounds, sounds.map(dict)]:
        assert type(route.decode({"sound": decoder}).batch(2).peek()["sound"]) is list


def test_without_a_key_a_random_decoder_draws_from_torch_and_others_draw_nothing():
    crop, pixels = sp.RandomResizedCrop(8), photo(40, 50)
    for call in [lambda: crop(pixels).numpy(), lambda: crop.decode(pixels)]:
        torch.manual_seed(0)
        draws = [call().tobytes() for _ in range(8)]
        torch.manual_seed(0)
        assert len(set(draws)) == 8 and call().tobytes() == draws[0]
    clip = crop([pixels] * 3)
    assert clip.shape == (3, 3, 8, 8) and (clip == clip[0]).all()
    state = torch.get_rng_state()
    crop(pixels, key=7), sp.Resize(8)(pixels), sp.Array("uint8")(b"a")
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        NameError("nmp"),
        ModuleNotFoundError("av"),
        OSError(errno.EMFILE, "Too many open files"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        sp.PipeError("needs the package msgpack"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_faults_of_the_code_or_the_machine_are_no_bad_samples(
    tmp_path, monkeypatch, on_error, error
):
    def fail(*_):
        raise type(error)(*error.args)

    sp.write_paged([{"sound.npy": bytes(99), "n": n} for n in range(12)], tmp_path)
    sounds, by_extension = sp.list_shards(tmp_path).read_paged(), None
    monkeypatch.setattr(np.lib.format, "read_magic", fail)
    for decoders in [
        {"sound.npy": fail},
        {"sound.npy": returning(fail, Excerpt.spec)},
        by_extension,
    ]:
        pipe = sounds.decode(decoders, on_error=on_error).batch(4)
        with pytest.raises(type(error), match=r"decoding .*sample 0.*'sound.npy'") as caught:
            run(pipe)
        assert caught.type is type(error) and pipe.bad_samples() == 0
