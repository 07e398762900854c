"""Makes a failing case smaller, for as long as it fails in the same way."""

import re
from collections import Counter

from tests.fuzz.case import Call


def _without_statement(case, gone, substitute):
    """Its readers read `substitute` instead."""

    def renamed(text):
        return re.sub(rf"\b{gone.name}\b", substitute, text)

    statements = tuple(each._replace(code=renamed(each.code)) for each in case.statements if each is not gone)
    return case._replace(statements=statements, results=tuple(map(renamed, case.results)))


def _dropped(items, at):
    return (*items[:at], *items[at + 1 :])


def _smaller(case):
    """Cases that are one step simpler, those that save most time first."""
    if case.entry != "optimize":
        yield case._replace(entry="optimize")
    for at in reversed(range(len(case.events))):
        events = _dropped(case.events, at)
        if any(isinstance(event, Call) for event in events):
            yield case._replace(events=events)
    if case.gradients != "none":
        yield case._replace(gradients="none")
    for at in range(len(case.results) if len(case.results) > 1 else 0):
        yield case._replace(results=_dropped(case.results, at))
    for statement in reversed(case.statements):
        for substitute in dict.fromkeys(statement.operands()):
            yield _without_statement(case, statement, substitute)
    if case.training:
        yield case._replace(training=False)
    for at, event in enumerate(case.events):
        if isinstance(event, Call) and set(event.layouts) != {"dense"}:
            dense = event._replace(layouts=("dense",) * len(event.layouts))
            yield case._replace(events=(*case.events[:at], dense, *case.events[at + 1 :]))


def _parts(case):
    counted = Counter((*case.statements, *case.results, *case.events, case.training, case.gradients, case.entry))
    return set(counted.items())


def shrink(case, fails):
    """A step that lost the failure is not tried again, since each try compiles."""
    passed = set()

    def still_fails(smaller):
        change = frozenset(_parts(case) ^ _parts(smaller))
        if change not in passed and fails(smaller):
            return True
        passed.add(change)
        return False

    while True:
        smaller = next(filter(still_fails, _smaller(case)), None)
        if smaller is None:
            return case
        case = smaller
