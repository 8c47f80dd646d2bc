"""Train PyTorch scripts on spot GPUs, and survive losing them.

The public surface is `init`, the `Run` that it returns, and the `ElasticCallback` of
`elastictrain.huggingface` and of `elastictrain.lightning`. Everything else is internal.
"""

import gc
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from elastictrain.train.run import Run

__all__ = ["init"]


def init() -> "Run":
    """Join the other ranks and return this process's run, under python, torchrun or etrain."""
    # Every restart waits for these imports, of which a quarter would go to futile collections.
    collecting = gc.isenabled()
    gc.disable()
    try:
        # Late, because the command line and the agent run where there is no torch.
        import torch._dynamo  # noqa: F401 (DDP and every optimizer would import it)

        from elastictrain.train.run import current_run
    finally:
        if collecting:
            gc.enable()
    return current_run()
