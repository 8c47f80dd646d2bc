"""The product's ledger, in memory. The supervisor may die before any write."""

from collections import defaultdict

from elastictrain.ledger import Ledger
from elastictrain.records import Event

# Written over and over while nothing happens.
_ROUTINE = {"seen_at", "steps", "step", "prices", "problem", "metric", "reached", "save_seconds"}


class WatchedLedger(Ledger):
    """Nobody else writes to it, so an answer holds until the next write to its table."""

    def __init__(self, laptop):
        super().__init__(":memory:")
        self._laptop = laptop
        self.answers = defaultdict(dict)

    def add(self, record):
        self._before_write(record, notable=True)
        if isinstance(record, Event):
            self._laptop.log(record.text)
        super().add(record)

    def change(self, record, **changes):
        if not changes:
            return record
        self._before_write(record, notable=not changes.keys() <= _ROUTINE)
        return super().change(record, **changes)

    def remove(self, record):
        self._before_write(record, notable=True)
        super().remove(record)

    def _before_write(self, record, notable):
        self._laptop.effect(notable)
        self.answers.pop(type(record), None)

    def _select(self, kind, *query):
        answers = self.answers[kind]
        if query not in answers:
            answers[query] = super()._select(kind, *query)
        return answers[query]
