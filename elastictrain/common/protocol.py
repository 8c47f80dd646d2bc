"""Versioned messages among script, agent and supervisor. Times are seconds since the epoch.

Between supervisor and agent, each message holds the sender's complete state. So a message may be
lost or repeated, and either side may restart at any time.
"""

from dataclasses import field
from enum import Enum
from typing import Any, Literal, TypeVar, get_args
from urllib.parse import unquote, urlsplit

from elastictrain.common import serialization

VERSION = 1

T = TypeVar("T")


class _Text(str, Enum):
    """`StrEnum`, which the Python 3.10 of many container images lacks."""

    def __str__(self) -> str:
        return str(self.value)


def encode(message: object) -> bytes:
    return serialization.dumps(message, VERSION)


def decode(line: bytes, *kinds: type[T]) -> T:
    return serialization.loads(line, VERSION, *kinds)


# Script and agent. They share the folder that CONTROL_VARIABLE names: the agent replaces
# CONTROL_FILE there atomically, and each rank appends lines to its own EVENTS_FILE.

CONTROL_VARIABLE = "ETRAIN_CONTROL_DIR"
SHELL_VARIABLE = "ETRAIN_SHELL_JOB"  # set if a shell started the script
CUDA_VARIABLE = "ETRAIN_NEEDS_CUDA"  # set if the script must not fall back to the CPU
STALL_VARIABLE = "ETRAIN_STALL_SECONDS"  # `limits.stall`; empty if there is none
CHECK_VARIABLE = "ETRAIN_CHECK"  # set under `etrain check`
CONTROL_FILE = "control.json"
EVENTS_FILE = "events-{rank}.jsonl"
SURVIVOR_FOLDER = "survivor"  # where a rank saves alone; a step's folder appears there complete
# Seconds past a notice's time that EC2 has to terminate a spot instance, before etrain does.
INTERRUPTION_GRACE = 30.0


def step_folder(step: int) -> str:
    """The name of the library's checkpoint of this step."""
    return f"step-{step:08d}"


class Recovery(_Text):
    """What a script goes on from after a node is lost without a notice."""

    IN_PLACE = "in_place"
    SAVE = "survivors_save"
    CHECKPOINT = "last_checkpoint"


@serialization.stored("SavePolicy")
class SavePolicy:
    every_seconds: float | None = None  # with neither interval: Young/Daly
    every_steps: int | None = None
    keep: int = 2
    metric: str | None = None
    goal: Literal["min", "max"] = "min"
    seconds_between_losses: float = 4 * 3600.0  # mean time between failures of the whole group


@serialization.stored("Group")
class Group:
    """A process group for ranks that are already running."""

    rank: int  # of this node's first rank
    size: int
    address: str  # of the store, which rank 0 hosts
    port: int


@serialization.stored("Control")
class Control:
    """The agent's requests to the ranks on its node. Nodes get updates at different times."""

    params: dict[str, Any] = field(default_factory=dict)
    saves: SavePolicy = SavePolicy()
    stop: bool = False  # save at the next step's end, send `Stopping`, and exit with 0
    save_requests: int = 0  # each increment asks for one save
    # How many of this generation's `Saved` are committed or skipped; node 0 only.
    saves_handled: int = field(default=0, metadata={"stored_as": "settled"})
    commit_seconds: float = 0.0  # from the last `Saved` to its commit; node 0 only
    recover: bool = False  # prepare for the loss of another node, and send `Recoverable`
    lost: bool = False  # one is lost: get to the end of a step, send `Waiting`, and save alone
    generation: int = 0  # rises when a later one takes over the ranks
    in_place: bool = False  # that may happen
    keep: bool = False  # after a stop, send `Waiting` and do not exit
    join: bool = False  # set up without the other ranks, and wait in `run.track`
    group: Group | None = None  # for waiting ranks to form
    exit: bool = False  # waiting ranks are not needed: exit with 0


@serialization.stored("Hello")
class Hello:
    """From every rank: the script watches `Control.stop`, and needs no SIGTERM."""

    announces_saves: bool  # only what `Saved` names is committed; else the folder is watched


@serialization.stored("Started")
class Started:
    """From rank 0, before its first step."""

    step: int  # steps already done: 0, or the restored checkpoint's
    total: int | None = None


@serialization.stored("Progress")
class Progress:
    """From rank 0 after each step, and whenever it logs."""

    step: int
    time: float
    metrics: dict[str, float] = field(default_factory=dict)
    data_wait: float = 0.0  # the recent share of step time spent waiting for data, from 0 to 1


@serialization.stored("Written")
class Written:
    """From the rank that has completed one file of a save, so that its upload can begin."""

    step: int
    path: str  # relative to ETRAIN_CHECKPOINT_DIR


@serialization.stored("Saved")
class Saved:
    """From each rank, once the files of all ranks are complete. They never change afterwards."""

    step: int
    path: str  # a file or folder, relative to ETRAIN_CHECKPOINT_DIR
    seconds: float  # how long it took to write
    metric: float | None = None  # the value of `SavePolicy.metric` logged at this very step


@serialization.stored("Stopping")
class Stopping:
    """From every rank: the exit that follows is a stop, not the end of training."""


@serialization.stored("Recoverable")
class Recoverable:
    """From every rank after its first step, and again if the recovery changes."""

    recovery: Recovery
    reason: str = ""  # why it is not a better one
    step_seconds: float = 0.0


@serialization.stored("LoopEnded")
class LoopEnded:
    """From every rank that has sent `Recoverable`: it will not respond to a loss any more."""


@serialization.stored("Waiting")
class Waiting:
    """From every rank that has no group and holds the whole state of a step's end."""

    step: int | None  # None: a joiner, which has no state yet
    metric: float | None = None  # as in `Saved`
    best_step: int | None = None  # of the last save that this process began for a better metric
    partial_mean: bool = False  # `run.mean` lacked the other ranks in this step
    generation: int = 0  # as in `Control`; it is sent again for each


Event = Hello | Started | Progress | Written | Saved | Stopping | Recoverable | LoopEnded | Waiting
EVENTS: tuple[type[Event], ...] = get_args(Event)


# Supervisor to agent.


@serialization.stored("FolderServer")
class FolderServer:
    """The server on a storage host, for nodes on other hosts."""

    addresses: tuple[str, ...]  # to try in turn
    port: int
    certificate: str  # PEM
    token: str = field(repr=False)


@serialization.stored("StoreKeys")
class StoreKeys:
    key_id: str = field(repr=False)
    secret: str = field(repr=False)


@serialization.stored("BucketAddress")
class BucketAddress:
    """With `server` or `keys` it is a secret: it is sent over SSH, and never stored."""

    url: str  # the experiment's own prefix
    region: str
    # Use the user's own cloud credentials, not the machine's role.
    user_credentials: bool = field(default=False, metadata={"stored_as": "login"})
    profile: str | None = None
    folder: str | None = None  # the storage folder's path, if it is on a host or is shared
    server: FolderServer | None = None  # for a node that does not have that folder
    endpoint: str | None = None  # of an S3 store other than AWS's
    keys: StoreKeys | None = None  # for that store


def folder_path(url: str) -> str:
    """The path in a file:// or ssh:// URL. One that starts with ~ is in the home folder."""
    path = unquote(urlsplit(url).path)
    return path[1:] if f"{path}/".startswith("/~/") else path


@serialization.stored("DataSet")
class DataSet:
    path: str  # in the workdir
    kind: Literal["bucket", "upload", "command", "host"]
    source: str  # a URL, an upload's digest, a shell command, or a path on the host
    region: str | None = None  # of a bucket
    size: int | None = None


class NoticeSource(_Text):
    """Where an agent gets its preemption notices."""

    EC2 = "aws"
    GCE = "gcp"
    SLURM = "slurm"
    NONE = "none"


@serialization.stored("Job")
class Job:
    """What a node is set up for. After a change, the affected setup steps run again."""

    experiment: str
    node: str
    bucket: BucketAddress
    code: str  # the workdir archive's digest
    pythons: tuple[str, ...]  # candidates for the base Python; the first with torch wins
    setup: str | None
    env: dict[str, str]
    secret_names: tuple[str, ...]
    notices: NoticeSource
    end_command: tuple[str, ...]  # terminates the node
    warn_at: float  # from this time on, the expiry counts as a notice
    expires_at: float
    setup_key: str = ""  # a hash of `setup` and its inputs; setup runs again when it changes
    data: tuple[DataSet, ...] = ()
    silence_seconds: float | None = None  # a setup command that prints nothing this long is killed
    torchrun: bool = False  # whether to preload torchrun
    version: int = 1  # of the code and the settings; `resume` increments it on a change
    gpu_count: int = 0  # that the node was rented with
    container: str | None = None  # the image in which `setup` and the script run
    host_setup: str | None = None  # with a container: what first prepares the machine itself
    needs_python: bool = False  # with a container: whether the script cannot run without it


@serialization.stored("Assignment")
class Assignment:
    """One node's part in a generation."""

    trial: int
    generation: int
    rank: int  # of the node
    nodes: int
    procs: int
    master_address: str
    master_port: int
    launcher: Literal["torchrun", "python", "shell"]
    run: tuple[str, ...]
    resume_args: tuple[str, ...] = ()
    params: dict[str, Any] = field(default_factory=dict)
    param_texts: dict[str, str] = field(default_factory=dict)  # as typed, for `run`
    checkpoint_dir: str | None = None
    pattern: str | None = None
    saves: SavePolicy = SavePolicy()
    stall_seconds: float | None = None
    damaged: tuple[int, ...] = ()  # commits never to restore again
    suspect: int | None = None  # a commit to skip this time, if there is an earlier one
    restore: int | None = None  # the commit that the user asked for; 0: start from scratch
    gpus: tuple[int, ...] | None = None  # its share of the node's; None: all
    own_workdir: bool = False  # a copy, because other trials run on the node too
    metric_regex: str | None = None
    stop_margin: float | None = None  # after a notice, stop this many seconds before termination
    command: Literal["run", "stop", "kill"] = "run"
    outputs: tuple[str, ...] = ()  # patterns in the workdir; none: whatever the job makes there
    checkpoint_ignore: tuple[str, ...] = ()  # regexes, from `ignore_rules.to_regexes`
    create_checkpoint_dir: bool = True
    start_from: bool = False  # whether the bucket holds files for a trial that has no commit
    addresses: tuple[str, ...] = ()  # of the generation's nodes, by rank
    recover: bool = False  # the supervisor lets the survivors of a lost node save
    peer_timeout: float | None = None  # seconds of silence after which to report another node
    lost: tuple[int, ...] = ()  # the ranks of the nodes that are gone, or reported silent
    in_place: bool = False  # the next generation may take over its ranks
    keep_ranks: bool = False  # and is expected to, so they wait when this one ends


@serialization.stored("Orders")
class DesiredState:
    job: Job
    assignments: tuple[Assignment, ...] = ()
    secrets: dict[str, str] | None = field(default=None, repr=False)  # None: keep what you have
    gone_at: float | None = None  # a simulated preemption's termination time
    hold_seconds: float = 0.0  # how long the node stays up after a failure, for debugging
    # Start the script for an empty seat, `rank` of `nodes`, while that generation's nodes train on.
    join: Assignment | None = None


BATCH_STATE_FILE = "desired-{rank}.json"  # among a batch job's files: a `DesiredState`


# Agent to supervisor.

WARNING_PREFIX = "warning: "  # of a warning's copy in the log
TRYING_AGAIN = "Trying again."  # the start of a warning about an error that is being retried
AGENT_RESTARTED = "The node's agent was restarted"  # an exit's reason, which decisions read back


class Outcome(_Text):
    SUCCEEDED = "succeeded"
    STOPPED = "stopped"  # as asked, or for a notice
    CRASHED = "crashed"
    ABORTED = "aborted"  # because of something on another node, or a restart of the agent
    DAMAGED = "damaged"  # the commit to restore failed its checksums
    FAILED = "failed"  # trying again would not help


# The start of `ExitInfo.reason` when the node's hardware is at fault. It is not a field, so that
# every release can read it from the ledger.
GPU_FAULT = "A GPU failed"


@serialization.stored("Ending")
class ExitInfo:
    """How a generation, or a failed setup, ended on one node."""

    outcome: Outcome
    time: float
    reason: str = ""
    tail: tuple[str, ...] = ()  # the failing rank's last lines
    secondary: bool = False  # the error is only a lost connection to another rank


@serialization.stored("Steps")
class Steps:
    """A generation's progress. Only scripts that use the library or a callback report it."""

    first: int  # steps done before it began
    last: int
    total: int | None = None
    first_at: float | None = None  # when its own first step ended
    last_at: float | None = None
    data_wait: float = 0.0
    recovery: Recovery | None = None  # known after the library's first step, on several nodes
    recovery_reason: str = ""
    in_place: bool = False  # it took over the ranks of the generation before

    @property
    def seconds_each(self) -> float | None:
        if self.first_at is None or self.last_at is None or self.last <= self.first + 1:
            return None
        return (self.last_at - self.first_at) / (self.last - self.first - 1)


@serialization.stored("GenerationReport")
class GenerationStatus:
    trial: int
    generation: int
    phase: Literal["restoring", "training", "saving", "ended"] = "restoring"
    restored: int | None = None  # the commit's number; 0 for `checkpoint.from`
    committed: int | None = None  # the last that this generation made
    started_at: float | None = None  # of the script
    steps: Steps | None = None
    save_seconds: float | None = None  # from the start of the last announced save to its commit
    warnings: tuple[str, ...] = ()
    exit_info: ExitInfo | None = field(default=None, metadata={"stored_as": "ending"})
    restored_name: str | None = None  # that checkpoint in the script's terms: its path and step
    can_survive: bool = False  # it may save if another node is lost, or is doing so
    silent_nodes: tuple[int, ...] = ()  # the ranks of those whose heartbeats have stopped


@serialization.stored("Seat")
class Seat:
    """The place in a group with which a node's ranks were started. It never changes for them."""

    rank: int  # of the node
    nodes: int
    waiting: bool = False  # a new generation can take them over now
    joiner: bool = False  # they have not been in a generation


@serialization.stored("GpuUse")
class GpuUse:
    busy: float  # from 0 to 1, over the last minute of training
    memory_used_mb: int
    memory_mb: int


@serialization.stored("OwnStart")
class OwnStart:
    """The generation that the nodes of a batch job have started by themselves."""

    generation: int
    master_port: int
    time: float


@serialization.stored("Report")
class AgentStatus:
    """Sent up the SSH channel on each change, and written to the bucket as the heartbeat."""

    time: float
    phase: Literal["waiting", "preparing", "ready", "failed"] = "waiting"
    failure: ExitInfo | None = None  # of the setup
    version: int = 0  # the `Job.version` that `phase` is about
    free_ports: tuple[int, ...] = ()
    gpus: tuple[GpuUse, ...] = ()
    gone_at: float | None = None  # the termination time, after a notice
    ending_itself: bool = False  # the node is about to run `Job.end_command`
    generations: tuple[GenerationStatus, ...] = ()
    own_start: OwnStart | None = None  # only from rank 0
    seat: Seat | None = None  # of ranks that can go on in place
    join_failed: bool = False  # for `DesiredState.join`, the script did not reach `run.track`
