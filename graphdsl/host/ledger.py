"""Ledger, the record by which each step of a run is done whole or not at all.

A step is a run, or one turn of a loop that waits and writes. It borrows the items that it takes.
They are used up when a step that has a lasting effect ends, or when the run returns. A step that
has to wait or is stopped gives them back.
"""

import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import attrs

from graphdsl.host import spills
from graphdsl.host.items import Entry, Item, Line, blames_value
from graphdsl.host.signals import DeferredSignals
from graphdsl.host.waits import Wait

T = TypeVar("T")

MOST_HELD = 2**24
"""The bytes of borrowed items that a loop keeps in memory from its earlier turns."""
_GRACE_SECONDS = 0.25


@attrs.define(eq=False)
class Account:
    """What one step has done so far, or one turn of a loop that writes nothing."""

    taken: list[Entry] = attrs.field(factory=list)
    size: int = 0
    """The bytes in memory of the items that inner turns have handed up."""
    latest: dict[Line, int] = attrs.field(factory=dict)
    """For each line, the last number that an inner turn has handed up."""
    undo: dict[Hashable, Callable[[], None]] = attrs.field(factory=dict)
    """What puts back each other thing that it has changed, by that thing."""
    has_acted: bool = False
    """Whether it has had a lasting effect, such as a write."""
    is_final: bool = False
    """Whether it can no longer be undone."""
    calls: dict[tuple[Hashable, int], tuple[Hashable, Any]] = attrs.field(factory=dict)
    """The operands and result of each call that an attempt has made. Inner turns share it."""
    counts: dict[Hashable, int] = attrs.field(factory=dict)
    """How many times this attempt at the step has come to each of the sites in `calls`."""


@attrs.define(eq=False)
class Ledger:
    """The accounts of one run: its own, then that of its current step, then those of inner turns.

    Signals are deferred for as long as it is open, so nothing cuts its methods short.
    """

    is_dry: bool = False
    remembers_calls: bool = True
    """Whether a step may have to start again after a call that must not be made twice."""
    can_pause: bool = True
    signals: DeferredSignals = attrs.field(factory=DeferredSignals)
    accounts: list[Account] = attrs.field(factory=lambda: [Account()])
    has_committed: bool = False
    is_finishing: bool = False
    """Whether the run must get to the end of its turn before it may stop."""
    debts: list[Wait] = attrs.field(factory=list)
    """The waits that were put off, since the step could not be undone."""
    blameless: BaseException | None = None
    """An error that the borrowed items did not cause, whatever its class."""
    was_overtaken: bool = False
    """Whether another run's write has made the current step start again."""
    grace_ends: float | None = None
    """Set once the run should have stopped, but is finishing."""
    _sites: set[Hashable] = attrs.field(factory=set)

    @property
    def can_undo(self) -> bool:
        return not self.accounts[-1].is_final

    @property
    def is_between_steps(self) -> bool:
        return len(self.accounts) == 1

    @property
    def is_in_inner_turn(self) -> bool:
        return len(self.accounts) > 2

    def undoes(self, error: BaseException) -> bool:
        """Whether this error undoes the current step. Otherwise what the step has done stands."""
        is_innocent = error is self.blameless or self.signals.raised or not blames_value(error)
        return self.can_undo and bool(is_innocent)

    def borrow(self, item: Item) -> None:
        self.accounts[-1].taken.append(item)

    def drop_last(self) -> None:
        """Uses up the item that was just taken, which no step can use."""
        entry = self.accounts[-1].taken.pop()
        entry.line.use_up(entry)

    def count_taken(self, line: Line) -> int:
        return sum(entry.line is line for entry in self.accounts[-1].taken)

    def on_undo(self, changed: Hashable, put_back: Callable[[], None]) -> None:
        self.accounts[-1].undo.setdefault(changed, put_back)

    def acted(self) -> None:
        """Notes an effect that lasts, but that can be undone or repeated."""
        self.accounts[-1].has_acted = True

    def sent(self) -> None:
        """Notes a put into a queue. It may have been made of any item that the run has taken."""
        step = self.accounts[-1]
        step.has_acted = True
        if step.taken:
            self.seal()
        elif self.accounts[0].taken:
            self._use_up(self.accounts[0])

    def seal(self) -> None:
        """Notes an effect that cannot be undone."""
        step = self.accounts[-1]
        step.has_acted = step.is_final = self.is_finishing = True

    def once(self, site: Hashable, call: Callable[[], T], operands: Hashable = None) -> T:
        """Makes a call, unless an earlier attempt at this step made it with the same operands."""
        step = self.accounts[-1]
        if not self.remembers_calls or not (step.calls or self.can_undo):
            return call()
        count = step.counts[site] = step.counts.get(site, 0) + 1
        if (found := step.calls.get((site, count))) is None or found[0] != operands:
            found = step.calls[site, count] = operands, call()
        result: T = found[1]
        return result

    def goes_on(self, site: Hashable) -> bool:
        """Whether a run that should stop goes on past `site`. A loop gets only a little longer."""
        if not self.is_finishing:
            return False
        self.grace_ends = self.grace_ends or time.monotonic() + _GRACE_SECONDS
        is_looping = site in self._sites
        self._sites.add(site)
        return not is_looping or time.monotonic() < self.grace_ends

    def begin_turn(self) -> None:
        self.is_finishing = not self.can_undo

    def open(self) -> int:
        """Begins a step or an inner turn, and returns its depth."""
        outer = self.accounts[-1]
        is_step = self.is_between_steps
        self.accounts.append(
            Account() if is_step else Account(calls=outer.calls, counts=dict(outer.counts))
        )
        return len(self.accounts)

    def close(self, hands_on: bool = False) -> None:
        """Ends a step or an inner turn that has run whole. With `hands_on`, it used no item."""
        account = self.accounts.pop()
        if account.has_acted and self.is_between_steps:
            self.has_committed = True
            self._use_up(self.accounts[0])
            if not hands_on and not self.is_dry:
                self._use_up(account)
                return
        outer = self.accounts[-1]
        for entry in account.taken:
            # A place may keep much alive, and only the first of a series needs one.
            if isinstance(entry, Item) and entry.place is not None and entry.line.reader:
                follows = outer.latest.get(entry.line) == entry.number - 1
                entry.place = None if follows else entry.line.reader.detached(entry.place)
                outer.latest[entry.line] = entry.number
        outer.taken += account.taken
        outer.undo = account.undo | outer.undo
        outer.counts = {} if self.is_between_steps else account.counts
        outer.size += sum(spills.size_of(x.value) for x in account.taken if isinstance(x, Item))
        if outer.size > MOST_HELD:
            # A step that is overtaken each time it waits would never get through reading again.
            spills.spill(outer.taken, may_rewind=not self.was_overtaken)
            outer.size = 0

    def next_turn(self, has_written: bool) -> None:
        """Ends a turn of a compiled loop, and begins the next."""
        account = self.accounts[-1]
        if account.taken or account.counts or account.undo or self.accounts[0].taken:
            account.has_acted |= has_written
            try:
                self.close()
            finally:
                self.open()
        else:  # the same, but faster
            self.has_committed |= account.has_acted or has_written
            account.has_acted = account.is_final = False
        self.is_finishing = False

    def rewind_to(self, depth: int) -> None:
        """Undoes the accounts from this depth on. That one begins again, with its calls."""
        calls = self.accounts[depth - 1].calls
        while len(self.accounts) >= depth:
            account = self.accounts.pop()
            for put_back in account.undo.values():
                put_back()
            for entry in reversed(account.taken):
                entry.line.give_back(entry)
        counts = dict(self.accounts[-1].counts) if self.accounts else {}
        self.accounts.append(Account(calls=calls, counts=counts))

    def settle(self, error: BaseException) -> None:
        """Gives back or drops all that the run holds, as the error that ended it requires."""
        if not self.is_dry and not self.undoes(error):
            # Unless the run has used the others, only the innermost turn's items can be at fault.
            holders = [account for account in self.accounts if account.taken]
            has_acted = any(account.has_acted for account in self.accounts)
            for account in self.accounts if has_acted else holders[-1:]:
                self._use_up(account)
        self.rewind_to(1)

    def release(self) -> None:
        """Uses up what a run that is returning holds. `settle` can still give that back."""
        if self.is_dry:
            self.rewind_to(1)
        for entry in self.accounts[0].taken:
            entry.line.use_up(entry)

    def _use_up(self, account: Account) -> None:
        if not self.is_dry and (account.taken or account.undo):
            for entry in account.taken:
                entry.line.use_up(entry)
            account.taken, account.undo, account.latest, account.size = [], {}, {}, 0
