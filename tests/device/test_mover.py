import collections
import dataclasses
import types

import numpy as np
import pytest
import torch

import shardpipes as sp


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    name: str = "a"


class Pinnable:
    def __init__(self, x):
        self.x = x

    def pin_memory(self):
        return self


class Wrapper(collections.abc.MutableSequence):
    def __init__(self, *parts):
        self.parts = list(parts)

    __len__ = lambda self: len(self.parts)  # noqa: E731
    __getitem__ = lambda self, index: self.parts[index]  # noqa: E731
    __delitem__ = insert = None

    def __setitem__(self, index, value):
        self.parts[index] = value


def tensors_in(item):
    if isinstance(item, torch.Tensor):
        return [item]
    if isinstance(item, Frozen | Pinnable):
        return [item.x]
    parts = item.values() if isinstance(item, collections.abc.Mapping) else item
    is_nested = isinstance(parts, collections.abc.Iterable)
    return [tensor for part in parts for tensor in tensors_in(part)] if is_nested else []


def moved(item):
    return next(iter(sp.from_iterable([0]).map(lambda _: item).to_device("meta")))


@pytest.mark.parametrize(
    "container",
    [
        Frozen,
        Pinnable,
        Wrapper,
        lambda x: collections.UserDict(x=x),
        lambda x: collections.OrderedDict(x=x),
        lambda x: collections.defaultdict(list, x=x),
        lambda x: types.MappingProxyType({"x": x}),
        lambda x: collections.deque([x, range(3), b"a"]),
        lambda x: collections.namedtuple("Pair", "x y")(x, None),
        lambda x: ({"deep": [Frozen(x)]},),
    ],
)
def test_containers_keep_their_type_and_the_original_is_untouched(container):
    item = container(torch.ones(2))
    result = moved(item)
    assert type(result) is type(item)
    assert [t.is_meta for t in (*tensors_in(result), *tensors_in(item))] == [True, False]


def test_an_objects_own_method_decides():
    @dataclasses.dataclass
    class InPlace:
        x: torch.Tensor
        lengths: torch.Tensor

        def to(self, device):
            self.x = self.x.to(device)

    item = InPlace(torch.ones(2), torch.ones(1))
    result = moved(item)
    assert result.x.is_meta and result.lengths.is_cpu and item.x.is_cpu
    packed = moved(torch.nn.utils.rnn.pack_sequence([torch.ones(2)]))
    assert packed.data.is_meta and packed.batch_sizes.is_cpu


def test_other_objects_pass_as_they_are():
    class Length:
        def to(self, unit):
            raise ValueError(f"{unit} is no unit")

    items = [Length(), range(4), bytearray(3), np.array(["a"]), np.float32(1), Frozen, len]
    items += [Frozen(np.ones(2)), collections.UserString("ab"), torch.Size([2])]
    assert all(ours is theirs for ours, theirs in zip(moved(items), items, strict=True))
