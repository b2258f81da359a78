"""Several views of each photo, for self-supervised learning. The data is that of `imagenet`.

In a training batch, `image` is a dict of views, each (B, V, 3, H, W): two `global` ones, and for
DINO `local` ones too.

The examples below use this data:

>>> import io, PIL.Image, shardpipes as sp
>>> PIL.Image.new("RGB", (64, 48)).save(jpg := io.BytesIO(), "JPEG")
>>> _ = sp.write_paged([{"image": jpg.getvalue(), "label": 0}], "data")
"""

from typing import Any, Literal

import shardpipes as sp
from shardpipes import augment as A
from shardpipes.recipes.imagenet import prepare, val

__all__ = ["dino", "prepare", "simclr", "train", "val"]


def train(
    source: Any, batch_size: int, *, views: Literal["simclr", "dino"] | sp.Views = "simclr"
) -> sp.Pipe:
    """Batches with several views of each photo.

    Args:
        source: The folder that `prepare` wrote.
        batch_size: The samples in a batch of one rank.
        views: A name, or what `simclr()` or `dino()` gave for other sizes.

    >>> from shardpipes.recipes import self_supervised
    >>> self_supervised.train("data", 1).peek()["image"]["global"].shape
    torch.Size([1, 2, 3, 224, 224])
    """
    if not isinstance(views, sp.Views):
        if views not in ("simclr", "dino"):
            raise sp.UsageError(f"views must be 'simclr', 'dino' or a Views, not {views!r}")
        views = simclr() if views == "simclr" else dino()
    return (
        sp.list_shards(source)
        .shuffle_shards()
        .split_by_rank()
        .split_by_worker()
        .read_paged()
        .shuffle(50_000)
        .decode({"image": views})
        .batch(batch_size, drop_last=True)
    )


def simclr(size: int = 224, *, strength: float = 1.0) -> sp.Views:
    """Two views, each cropped, mirrored, jittered, and perhaps gray or blurred.

    Args:
        size: The side of a view.
        strength: Scales the colour jitter.

    >>> from shardpipes.recipes import self_supervised
    >>> views = self_supervised.simclr(32, strength=0.5)
    >>> self_supervised.train("data", 1, views=views).peek()["image"]["global"].shape
    torch.Size([1, 2, 3, 32, 32])
    """
    most = 0.8 * strength
    view = sp.RandomResizedCrop(size, flip=True).then(
        A.ColorJitter(most, most, most, 0.2 * strength, p=0.8),
        A.RandomGrayscale(0.2),
        A.GaussianBlur(size // 10 | 1, p=0.5),
    )
    return sp.Views(**{"global": [view] * 2})


def dino(size: int = 224, *, local_size: int = 96, local_views: int = 8) -> sp.Views:
    """Two global views of at least 40% of the photo, and local ones of 5% to 40%.

    Args:
        size: The side of a global view.
        local_size: The side of a local view.
        local_views: How many local views there are.

    >>> from shardpipes.recipes import self_supervised
    >>> views = self_supervised.dino(32, local_size=16, local_views=4)
    >>> self_supervised.train("data", 1, views=views).peek()["image"]["local"].shape
    torch.Size([1, 4, 3, 16, 16])
    """

    def view(side: int, scale: tuple[float, float], blur: float) -> Any:
        return sp.RandomResizedCrop(side, scale, flip=True, interpolation="bicubic").then(
            A.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8),
            A.RandomGrayscale(0.2),
            A.GaussianBlur(13, p=blur),
        )

    first, second = view(size, (0.4, 1), 1), view(size, (0.4, 1), 0.1)
    views = {"global": [first, second.then(A.RandomSolarize(128, p=0.2))]}
    if local_views:
        views["local"] = [view(local_size, (0.05, 0.4), 0.5)] * local_views
    return sp.Views(**views)
