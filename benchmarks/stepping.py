"""The script that the benchmarks train: a tiny model, whose first rank notes when each step ends.

Under etrain it uses the library. Otherwise it is a bare DDP loop, which is the baselines' best.
"""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

PACE = 0.05
TENSORS = 16  # that the ballast is divided among


def note(world_size: int) -> None:
    with Path(os.environ["STEPS"]).open("a") as file:
        print(time.time(), world_size, file=file)


def tensors(size: int) -> dict[str, torch.Tensor]:
    return {f"values{n}": torch.rand(size // 4 // TENSORS) for n in range(TENSORS)}


def with_library() -> None:
    import elastictrain as et

    run = et.init()
    linear = torch.nn.Linear(8, 1)
    ballast = tensors(int(os.environ.get("BALLAST", 4 * TENSORS)))
    for name, values in ballast.items():
        linear.register_parameter(name, torch.nn.Parameter(values, requires_grad=False))
    model = run.wrap(linear)
    run.track(model=model)
    for step in run.steps(max_steps=10**6):
        model(torch.ones(8)).sum().backward()
        for values in ballast.values():
            values[:: 2**20] += 1  # so that no part of it can be left out of a save
        if run.rank == 0:
            note(run.world_size)
        time.sleep(PACE)
        if step.number % 20 == 0 and run.mean(float(Path(os.environ["GATE"]).exists())):
            break


def bare() -> None:
    store, rank, size = next(dist.rendezvous("env://"))
    # Without a prefix, a restarted group finds the addresses of the one before it.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size
    )
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    while True:
        model(torch.ones(8)).sum().backward()
        if rank == 0:
            note(size)
        time.sleep(PACE)


if __name__ == "__main__":
    with_library() if "ETRAIN_EXPERIMENT" in os.environ else bare()
