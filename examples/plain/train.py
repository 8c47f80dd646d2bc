"""An ordinary torchrun script: a small character model that learns Python's own help pages."""

import argparse
import os
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CONTEXT = 12
ALPHABET = 128


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Embedding(ALPHABET, 16),
        nn.Flatten(),
        nn.Linear(CONTEXT * 16, 256),
        nn.GELU(),
        nn.Linear(256, ALPHABET),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--pace", type=float, default=0.0, help="seconds to pause at each step")
    parser.add_argument("--resume", type=Path, help="a checkpoint to go on from")
    args = parser.parse_args()

    gpu = int(os.environ["LOCAL_RANK"]) if torch.cuda.is_available() else None
    device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
    if gpu is not None:
        torch.cuda.set_device(gpu)
    dist.init_process_group("gloo" if gpu is None else "nccl")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    windows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, 1)

    torch.manual_seed(0)
    model = make_model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    done = 0
    if args.resume:
        checkpoint = torch.load(args.resume, map_location="cpu", weights_only=True)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        done = checkpoint["step"]
        if rank == 0:
            print(f"resumed from step {done}", flush=True)
    parallel = DistributedDataParallel(model)

    Path("out").mkdir(exist_ok=True)
    for step in range(done + 1, args.steps + 1):
        torch.manual_seed(step * world_size + rank)
        batch = windows[torch.randint(len(windows), (128,))].to(device)
        loss = nn.functional.cross_entropy(parallel(batch[:, :-1]), batch[:, -1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(args.pace)

        last = step == args.steps
        if rank == 0 and (step % 10 == 0 or last):
            print(f"step {step} loss {loss.item():.4f}", flush=True)
        if rank == 0 and (step % args.save_every == 0 or last):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, "out/ckpt.pt")

    dist.barrier()
    del parallel  # with gloo, freeing it after its process group can deadlock
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
