"""Lets the product's commands run on a simulated laptop, by the simulation's clock.

Only what would leave this process is replaced: the time, the start of a supervisor, threads, and
the packing of the workdir and the agent.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace as Fake

from elastictrain.api import (
    adopt,
    changes,
    clouds,
    code_archive,
    copies,
    move,
    resume,
    submit,
    wait,
    workspace,
)
from elastictrain.nodes import bundle
from elastictrain.storage import copy, workdir
from tests.simulation.bucket import SimulatedBucket

_TIMED = (adopt, changes, copies, move, resume, submit, wait)


class Interrupted(BaseException):
    """The user has pressed Ctrl-C."""


@contextmanager
def replaced(module, name, value):
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


def simulated_time(clock):
    """Stands for the module `time`. The user does not wait for a command that sleeps."""

    def sleep(seconds):
        raise Interrupted

    return Fake(time=lambda: clock.now, monotonic=lambda: clock.now, sleep=sleep)


def _one_thread(*_):
    def submit(call, *arguments):
        return Fake(result=lambda: call(*arguments))

    return nullcontext(Fake(map=map, submit=submit))


class Workspace(workspace.Workspace):
    def __init__(self, world, laptop, bucket_calls):
        super().__init__(home=laptop.home)
        self.ledger, self._world, self._laptop = laptop.ledger, world, laptop
        self._bucket_calls = bucket_calls

    def provisioner(self, cloud):
        return self._world.backend(cloud)

    def bucket(self, experiment):
        return SimulatedBucket(self._world.storage(experiment.bucket), self._bucket_fails)

    def find(self, identity):
        self._laptop.start()
        return self.ledger.experiment(identity)

    def _bucket_fails(self):
        self._bucket_calls -= 1
        if self._bucket_calls == -1:
            raise Interrupted
        return self._laptop.bucket_fails()


@contextmanager
def shell(world, laptop, bucket_calls=-1):
    """Yields a workspace for one command, which is interrupted after so many `bucket_calls`."""

    @contextmanager
    def restarting(*_):
        laptop.stop()
        try:
            yield
        finally:
            laptop.start()

    def pack(workspace, spec):
        packed = workdir.Packed(f"code-{world.clock.now:.0f}", (), 1, ())
        fields = {"setup_key": "", "commit": None, "dirty": False, "warnings": ()}
        return Fake(archive=Path(__file__), packed=packed, **fields)

    time = simulated_time(world.clock)
    spawn = Fake(restarting=restarting, stop=lambda *_: laptop.stop())
    with ExitStack() as stack:
        for replacement in (
            *((module, "time", time) for module in _TIMED),
            *((module, "spawn", spawn) for module in (resume, move)),
            *((module, "ThreadPoolExecutor", _one_thread) for module in (clouds, copy)),
            (code_archive, "pack", pack),
            (bundle, "agent_archive", lambda: b"agent"),
            (world, "acting", laptop),
        ):
            stack.enter_context(replaced(*replacement))
        yield Workspace(world, laptop, bucket_calls)
