"""Pretrain a tiny language model on a data by tensor mesh, in a run whose data may change.

    torchrun --nproc-per-node 4 examples/long_run.py run --tensor-parallel 2

Each folder in run/corpora is a paged dataset with the fields "input_ids" and "id". Stop the run at
any time, add or remove corpora and shards, and start it again on any number of ranks: it trains
once on every document that is still there. `long_run_audit.py` does that, and checks it.
"""

import argparse
import json
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardpipes as sp

VOCABULARY, WIDTH, HEAD, LENGTH = 64, 32, 8, 64


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path, help="the folder of corpora, checkpoints and logs")
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=4, help="for each data-parallel rank")
    parser.add_argument("--workers", type=int, default=0, help="for each rank")
    parser.add_argument("--save-every", type=int, default=4, metavar="STEPS")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="die there, to try a restart")
    return parser.parse_args()


def make_loaders(args, mesh):
    """The loaders for training and for validation. The ranks of one model get equal batches."""
    parts = {}, {}
    for folder in (args.run / "corpora").iterdir():
        documents = sp.list_shards(folder, on_error="skip").read_paged()
        for part, pipe in zip(parts, documents.random_split([0.9, 0.1], key="id"), strict=True):
            part[folder.name] = pipe.pack(LENGTH, keep=["id"], shift=True)
    train = sp.mix({name: rows.shuffle_shards().shuffle(1000) for name, rows in parts[0].items()})
    for pipe in (train.allow_changes(), sp.mix(parts[1])):
        share = pipe.split_by_rank(group=mesh["dp"], mask="valid").split_by_worker()
        yield share.batch(args.batch_size).loader(args.workers, device=mesh.device_type)


class Model(nn.Module):
    """One layer of attention, in which each token sees the earlier ones of its own document."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, positions):
        x, document = self.tokens(tokens) + self.positions(positions), (positions == 0).cumsum(1)
        visible = (document[:, :, None] == document[:, None]).tril()[:, None]
        heads = [
            f(x).unflatten(2, (-1, HEAD)).transpose(1, 2)
            for f in (self.query, self.key, self.value)
        ]
        mixed = nn.functional.scaled_dot_product_attention(*heads, visible)
        return self.head(x + self.out(mixed.transpose(1, 2).flatten(2)))


def make_model(mesh):
    torch.manual_seed(0)
    plan = {name: ColwiseParallel() for name in ("query", "key", "value")}
    model = parallelize_module(
        Model().to(mesh.device_type), mesh["tp"], plan | {"out": RowwiseParallel()}
    )
    return fully_shard(model, mesh=mesh["dp"])


def loss_of(model, batch):
    """The sum of the losses and their count, without the rows that only keep ranks in step."""
    labels = batch["labels"].where(batch["valid"][:, None], -100).flatten()
    logits = model(batch["input_ids"], batch["position_ids"]).flatten(0, 1)
    return nn.functional.cross_entropy(logits, labels, reduction="sum"), (labels >= 0).sum()


def documents_of(batch):
    return [name for row, ok in zip(batch["id"], batch["valid"], strict=True) if ok for name in row]


def train(args, mesh, log):
    loader, val_loader = make_loaders(args, mesh)
    model = make_model(mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach=False)

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "data": loader}

    # The file .metadata is written last, so a checkpoint that has one is whole.
    if saved := sorted(args.run.glob("step-*/.metadata")):
        dcp.load(found := state(), checkpoint_id=saved[-1].parent)
        set_state_dict(
            model, optimizer, model_state_dict=found["model"], optim_state_dict=found["optimizer"]
        )
    log(resumed=loader.step)
    for batch in loader:
        total, count = loss_of(model, batch)
        optimizer.zero_grad()
        (loss := total / count.clamp(min=1)).backward()
        optimizer.step()
        log(step=loader.step, loss=loss.item(), documents=documents_of(batch))
        if loader.step == args.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if loader.step % args.save_every == 0:
            dcp.save(state(), checkpoint_id=args.run / f"step-{loader.step:08}")
    with torch.no_grad():
        sums, documents = torch.zeros(2, device=mesh.device_type), []
        for batch in val_loader:
            sums += torch.stack(loss_of(model, batch))
            documents += documents_of(batch)
    dist.all_reduce(sums, group=mesh["dp"].get_group())
    log(validation=(sums[0] / sums[1]).item(), documents=documents)


def main():
    args, device = parse(), "cuda" if torch.cuda.is_available() else "cpu"
    shape = (int(os.environ["WORLD_SIZE"]) // args.tensor_parallel, args.tensor_parallel)
    mesh = init_device_mesh(device, shape, mesh_dim_names=("dp", "tp"))
    name = "log-{}-{}.jsonl".format(*mesh.get_coordinate())
    with open(args.run / name, "a", buffering=1) as file:
        train(args, mesh, lambda **entry: print(json.dumps(entry), file=file))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
