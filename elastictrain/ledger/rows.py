"""Records to rows and back."""

import dataclasses
import json
import sqlite3
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, TypeVar

from elastictrain import codec
from elastictrain.records import (
    Checkpoint,
    Event,
    Experiment,
    Generation,
    Node,
    Refusal,
    Trial,
    Wish,
)

Record = Experiment | Trial | Node | Refusal | Generation | Checkpoint | Event | Wish
R = TypeVar("R", bound=Record)

MOST_KNOWN = 5_000  # a long run fills the caches with rows that have changed since


class Table:
    def __init__(self, database: sqlite3.Connection, kind: type) -> None:
        self.name = "wishes" if kind is Wish else f"{kind.__name__.lower()}s"
        query = "SELECT name, type, pk FROM pragma_table_info(?) ORDER BY cid"
        columns = database.execute(query, [self.name]).fetchall()
        self.keys = [name for name, _, is_key in columns if is_key]
        self._kind = kind
        types = {field.name: field.type for field in dataclasses.fields(kind)}
        self._types: dict[str, Any] = {name: types[name] for name, _, _ in columns}
        self._nested = {name for name, declared, _ in columns if declared == "JSON_TEXT"}
        # Each pass of a supervisor reads all its rows, and few of them have changed.
        self.record = lru_cache(MOST_KNOWN)(self._record)

    def row(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        nested = [name for name in self._nested if fields.get(name) is not None]
        return {**fields, **{n: json.dumps(fields[n], default=dataclasses.asdict) for n in nested}}

    def _record(self, row: tuple[Any, ...]) -> Any:
        cells = zip(self._types.items(), row, strict=True)
        return self._kind(
            **{name: _value(kind, cell, name in self._nested) for (name, kind), cell in cells}
        )


@lru_cache(MOST_KNOWN)  # a row that has changed has few new cells
def _value(kind: Any, cell: Any, nested: bool) -> Any:
    return codec.build(kind, json.loads(cell) if nested and cell else cell)
