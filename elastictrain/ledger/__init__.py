"""The local SQLite database of experiments. No other package contains SQL."""

import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from elastictrain.common.errors import BadInput, NotFound
from elastictrain.common.protocol import Progress
from elastictrain.ledger import schema
from elastictrain.ledger.rows import RecordTable
from elastictrain.records import (
    Checkpoint,
    Event,
    Experiment,
    Generation,
    History,
    LaunchFailure,
    Node,
    Snapshot,
    Summary,
    Trial,
    UserRequest,
)
from elastictrain.version import VERSION

SNAPSHOT_EVENTS = 200

Record = Experiment | Trial | Node | LaunchFailure | Generation | Checkpoint | Event | UserRequest
R = TypeVar("R", bound=Record)


class Ledger(threading.local):
    """Reads and writes records. Each thread that uses it gets its own connection and transactions.

    A transaction blocks every other writer, so none may span a remote call.
    """

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.database = schema.connect(path)
        self._inode = _inode(self.path)
        self._table: Callable[[type], RecordTable] = cache(partial(RecordTable, self.database))

    @property
    def id(self) -> str:
        return str(self._value("SELECT id FROM ledger"))

    @property
    def is_deleted(self) -> bool:
        """Whether the open file is no longer at `path`. It can still be read, but has no writer."""
        return _inode(self.path) != self._inode

    def transaction(self) -> AbstractContextManager[None]:
        return schema.transaction(self.database)

    def add(self, record: Record) -> None:
        """Insert a record, or overwrite the one that has its key."""
        with self.transaction():
            self._table(type(record)).put(record)

    def change(self, record: R, **changes: Any) -> R:
        """Write only these fields, since another process may be writing others.

        Returns the record with the changes. Writes nothing if its row has been removed.
        """
        if changes:
            with self.transaction():
                self._table(type(record)).update(record, changes)
        return replace(record, **changes)

    def refresh(self, record: R, **fields: Any) -> R:
        """Like `change`, but writes only what differs from `record`."""
        changes = {name: value for name, value in fields.items() if getattr(record, name) != value}
        return self.change(record, **changes) if changes else record

    def remove(self, record: Record) -> None:
        self._table(type(record)).delete(record)

    def experiments(self) -> list[Experiment]:
        return self._select(Experiment, "ORDER BY created_at")

    def summaries(self) -> list[Summary]:
        """One row for each experiment. The cost is None unless it is final."""
        rows = self.database.execute(
            "SELECT id, name, state, cloud, created_at, "
            "(SELECT max(step) FROM trials WHERE experiment = id), final_cost, "
            "json_extract(spec, '$.params'), json_extract(spec, '$.metric.name'), "
            "(SELECT iif(json_extract(spec, '$.metric.goal') = 'min', min(metric), max(metric)) "
            "FROM trials WHERE experiment = id) "
            "FROM experiments ORDER BY created_at"
        )
        return [Summary(*row) for row in rows]

    def experiment(self, identity: str) -> Experiment:
        """Find by id or by name. A name means the live experiment, or else the newest."""
        identity = identity.encode(errors="backslashreplace").decode()  # it may be no UTF-8
        if found := self._select(Experiment, "WHERE id = ?", identity):
            return found[0]
        found = self._select(Experiment, "WHERE name = ? ORDER BY created_at", identity)
        if not found:
            rows = self.database.execute("SELECT id, name FROM experiments")
            close = get_close_matches(identity, [word for row in rows for word in row], 1)
            hint = f"Did you mean {close[0]}?" if close else "`etrain status` lists them."
            raise NotFound(f"There is no experiment {identity}. {hint}")
        live = [experiment for experiment in found if not experiment.inactive]
        if len(live) > 1:
            ids = ", ".join(experiment.id for experiment in live)
            raise BadInput(f"Several live experiments are named {identity}. Give an id: {ids}.")
        return (live or found)[-1]

    def history(self, experiment: str) -> History:
        mine = "WHERE experiment = ? ORDER BY rowid"
        record = self.experiment(experiment)  # read first: if it is inactive, the rest is final
        return History(
            record,
            tuple(self._select(Trial, mine, experiment)),
            tuple(self.nodes(experiment, "node")),
            tuple(self._select(Generation, mine, experiment)),
            tuple(self.nodes(experiment, "supervisor")),
        )

    def snapshot(self, experiment: str, now: float) -> Snapshot:
        with self.transaction():
            events = self.events(experiment, last=SNAPSHOT_EVENTS)
            return Snapshot(now, self.history(experiment), tuple(events), VERSION)

    def pending_requests(self, experiment: str) -> list[UserRequest]:
        return self._select(UserRequest, "WHERE experiment = ? ORDER BY number", experiment)

    def node(self, identity: str) -> Node:
        return self._select(Node, "WHERE id = ?", identity)[0]

    def nodes(self, experiment: str, role: str) -> list[Node]:
        query = "WHERE experiment = ? AND role = ? ORDER BY rowid"
        return self._select(Node, query, experiment, role)

    def trial(self, generation: Generation) -> Trial:
        query = "WHERE experiment = ? AND number = ?"
        return self._select(Trial, query, generation.experiment, generation.trial)[0]

    def open_generations(self, experiment: str) -> list[Generation]:
        query = "WHERE experiment = ? AND verdict IS NULL ORDER BY rowid"
        return self._select(Generation, query, experiment)

    def recent_nodes(self, since: float) -> list[Node]:
        """The nodes of all experiments that have not ended before `since`."""
        return self._select(Node, "WHERE coalesce(ended_at, ?1) >= ?1", since)

    def launch_failures(self, experiment: str) -> list[LaunchFailure]:
        return self._select(LaunchFailure, "WHERE experiment = ? ORDER BY time", experiment)

    def recent_launch_failures(self, since: float) -> list[LaunchFailure]:
        return self._select(LaunchFailure, "WHERE time >= ?", since)

    def checkpoints(self, experiment: str, last: int = -1) -> list[Checkpoint]:
        query = "WHERE experiment = ? ORDER BY rowid DESC LIMIT ?"
        return self._select(Checkpoint, query, experiment, last)[::-1]

    def count_checkpoints(self, experiment: str) -> int:
        return int(self._value("SELECT count(*) FROM checkpoints WHERE experiment = ?", experiment))

    def last_checkpoint(self, trial: Trial) -> Checkpoint | None:
        query = "WHERE experiment = ? AND trial = ? ORDER BY number DESC LIMIT 1"
        return next(iter(self._select(Checkpoint, query, trial.experiment, trial.number)), None)

    def has_checkpoint_before(self, g: Generation) -> bool:
        """Whether an earlier generation of the trial has made one."""
        query = "WHERE experiment = ? AND trial = ? AND generation < ? LIMIT 1"
        return bool(self._select(Checkpoint, query, g.experiment, g.trial, g.number))

    def restored_checkpoint(self, g: Generation) -> Checkpoint | None:
        query = "WHERE experiment = ? AND trial = ? AND number = ?"
        return next(iter(self._select(Checkpoint, query, g.experiment, g.trial, g.restored)), None)

    def events(self, experiment: str, after: int = 0, last: int = -1) -> list[Event]:
        query = "WHERE experiment = ? AND id > ? ORDER BY id DESC LIMIT ?"
        return self._select(Event, query, experiment, after, last)[::-1]

    def add_metrics(self, generation: Generation, reports: Iterable[Progress]) -> None:
        trial = generation.experiment, generation.trial
        with self.transaction():
            self.database.executemany(  # there may be millions, which sqlite-utils is slow for
                "INSERT OR REPLACE INTO metrics VALUES (?, ?, ?, ?, ?, ?, ?)",
                (
                    (*trial, name, report.step, generation.number, report.time, value)
                    for report in reports
                    for name, value in report.metrics.items()
                ),
            )

    def delete_metrics_after(self, generation: Generation, step: int) -> None:
        """Delete what earlier generations logged after `step`, from which this one resumed."""
        self.database.execute(
            "DELETE FROM metrics "
            "WHERE experiment = ? AND trial = ? AND generation < ? AND step > ?",
            [generation.experiment, generation.trial, generation.number, step],
        )

    def best_metric(self, trial: Trial, name: str, goal: str) -> float | None:
        best: float | None = self._value(
            f"SELECT {'min' if goal == 'min' else 'max'}(value) FROM metrics "
            "WHERE experiment = ? AND trial = ? AND name = ? AND abs(value) < 9e999",
            *(trial.experiment, trial.number, name),
        )
        return best

    def _select(self, kind: type[R], clauses: str, *values: object) -> list[R]:
        table = self._table(kind)
        cursor = self.database.execute(f"SELECT * FROM {table.name} {clauses}", values)
        return [table.record(row) for row in cursor]

    def _value(self, query: str, *values: object) -> Any:
        return self.database.execute(query, values).fetchone()[0]


def _inode(path: Path) -> int | None:
    return path.stat().st_ino if path.exists() else None
