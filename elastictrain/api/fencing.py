"""Keep a node whose host did not answer from committing checkpoints during or after a move.

Such a node may train on. It stops only when the number of its next manifest is taken, so a move
must take that number, and must not delete the manifests until the node has expired.
"""

from collections.abc import Iterable

from elastictrain.common.protocol import SavePolicy
from elastictrain.records import Generation, History
from elastictrain.storage import checkpoints, layout
from elastictrain.storage.bucket import Bucket
from provisioners.types import GIVEN_UP


def fence_off(bucket: Bucket, history: History, now: float) -> None:
    """Write a claim after each generation that may still run, unless a later one has done so."""
    for generation in _may_still_run(history, now):
        last = checkpoints.head(bucket, generation.trial)
        if last and last.generation <= generation.number:
            log = checkpoints.ManifestLog(
                bucket, generation.trial, generation.number + 1, SavePolicy()
            )
            log.claim(now)


def needed_manifests(keys: Iterable[str], history: History, now: float) -> set[str]:
    """Those of `keys` that fence off a generation that may still run."""
    folders = tuple({f"{layout.manifests(g.trial)}/" for g in _may_still_run(history, now)})
    return {key for key in keys if key.startswith(folders)}


def _may_still_run(history: History, now: float) -> list[Generation]:
    unreached = {
        node.id
        for node in history.nodes
        if node.machine and node.machine.reason == GIVEN_UP and now < node.first_expiry
    }
    return [g for g in history.generations if unreached.intersection(g.nodes)]
