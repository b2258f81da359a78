"""Train an image classifier. Stop it at any time, and the same command goes on from there.

    python examples/train.py data
    torchrun --nproc-per-node 8 examples/train.py data

data/train and data/val are what `shardpipes.recipes.imagenet.prepare` wrote.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardpipes.recipes import imagenet


def parse(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", help="a folder or URL that holds train and val")
    parser.add_argument("--checkpoint", type=Path, default="checkpoint.pt")
    parser.add_argument("--save-every", type=int, default=500, metavar="STEPS")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=128, help="for each rank")
    parser.add_argument("--size", type=int, default=224, help="the side of a crop")
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--workers", type=int, default=2, help="for each rank")
    return parser.parse_args(argv)


def make_model(classes):
    layers = []
    for before, after in [(3, 16), (16, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.GroupNorm(4, after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, classes))


def train(args, device):
    pipe = imagenet.train(f"{args.data}/train", args.batch_size, size=args.size)
    val_pipe = imagenet.val(f"{args.data}/val", args.batch_size, size=args.size)
    on_device = {"device": device, "then": imagenet.batch_operations()}
    loader, val_loader = (each.loader(args.workers, **on_device) for each in (pipe, val_pipe))

    torch.manual_seed(0)
    model = make_model(args.classes).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9)
    first_epoch, step = 0, 0
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        pipe.restore(saved["data"])
        first_epoch, step = saved["data"]["epoch"], saved["data"]["step"]
        report(f"resuming epoch {first_epoch} at step {step}")
    replica = DistributedDataParallel(model) if dist.is_initialized() else model

    for epoch in range(first_epoch, args.epochs):
        pipe.set_epoch(epoch)
        for batch in loader:
            logits = replica(batch["image"])
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, batch["label"]).backward()
            optimizer.step()
            step += 1
            if step % args.save_every == 0:
                save(args.checkpoint, model, optimizer, pipe.checkpoint(epoch, step))
        step = 0
        save(args.checkpoint, model, optimizer, pipe.checkpoint(epoch + 1, step))
        right, seen = validate(model, val_loader, device)
        report(f"epoch {epoch}: {right} of {seen} right ({right / seen:.1%})")


@torch.no_grad()
def validate(model, loader, device):
    model.eval()
    counts = torch.zeros(2, dtype=torch.int64, device=device)
    for batch in loader:
        right = model(batch["image"]).argmax(1) == batch["label"]
        counts += torch.stack([(right & batch["valid"]).sum(), batch["valid"].sum()])
    if dist.is_initialized():
        dist.all_reduce(counts)
    model.train()
    return counts.tolist()


def save(path, model, optimizer, position):
    """The position is the same on every rank, so one of them saves for all."""
    if is_first_rank():
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "data": position}
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, f"{path}.part")
        os.replace(f"{path}.part", path)  # a kill never leaves half a checkpoint


def report(message):
    if is_first_rank():
        print(message, flush=True)


def is_first_rank():
    return not dist.is_initialized() or dist.get_rank() == 0


def main(argv=None):
    args, device = parse(argv), torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args, device)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
