"""Counts which implementation each call of an op took, for as long as someone asks."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Choice(NamedTuple):
    part: str
    implementation: str
    reasons: tuple[tuple[str, str], ...] = ()  # why not each of higher rank, with its name


current: ContextVar[Counter[Choice] | None] = ContextVar("tally", default=None)


def count(part: str, implementation: str, reasons: tuple[tuple[str, str], ...] = ()) -> None:
    if (counts := current.get()) is not None:
        counts[Choice(part, implementation, reasons)] += 1


# So torch.compile calls it as it traces. `assume_constant_result` does this, but imports Dynamo.
count._dynamo_marked_constant = True  # type: ignore[attr-defined]


@contextmanager
def counting(counts: Counter[Choice]) -> Iterator[Counter[Choice]]:
    token = current.set(counts)
    try:
        yield counts
    finally:
        current.reset(token)
