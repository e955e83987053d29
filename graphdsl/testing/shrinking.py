"""Makes a failing script as small as it can be.

Hypothesis shrinks an integer by bisection, which stops at 192 for a fault at every multiple of 64.
Here the sizes are tried in order.
"""

from collections.abc import Callable, Iterator

from graphdsl.testing.replays import NAMED, STATIC, Script
from graphdsl.testing.trials import Trial

_TRIED_IN_ORDER = 260
_MOST_TRIALS = 5000


def shrink(failure: Trial, attempt: Callable[[Script], Trial | None]) -> Trial:
    """The smallest failure that can be reached from this one, until `attempt` gives None."""
    tried = {failure.script}
    while True:
        for script in _simpler(failure):
            if script in tried:
                continue
            tried.add(script)
            trial = attempt(script)
            if trial is None or len(tried) > _MOST_TRIALS:
                return failure
            if trial.error and _complexity(trial) < _complexity(failure):
                failure = trial
                break
        else:
            return failure


def _complexity(trial: Trial) -> tuple[object, ...]:
    sizes, choices, form, edit = trial.script
    operands = trial.use[1] if trial.use else ()
    counts = bool(edit), len(operands), len(sizes), sum(x.ndim for x in operands)
    return *counts, sum(sizes) + (edit.value if edit else 0), form, len(choices), choices, sizes


def _simpler(trial: Trial) -> Iterator[Script]:
    script = trial.script
    sizes, choices, form, edit = script
    yield script._replace(edit=None)
    if edit:  # the sample may be able to draw the same
        yield from (script._replace(edit=None).with_size(i, edit.value) for i in range(len(sizes)))
    yield from (script._replace(form=each) for each in (STATIC, NAMED) if each < form)
    for other in _simpler_choices(choices):
        # A lower rank takes fewer sizes, and moves the axis that an edit names.
        for gone in range(len(sizes), -1, -1):
            fewer = script._replace(choices=other, sizes=sizes[:gone] + sizes[gone + 1 :])
            yield fewer
            for back in range(1, min(edit.place, 3) + 1) if edit else ():
                yield fewer._replace(edit=edit and edit._replace(place=edit.place - back))
        yield script._replace(choices=other, sizes=tuple(sorted(sizes, reverse=True)))
    for position, size in sorted(enumerate(sizes), key=lambda each: each[1]):
        yield from (script.with_size(position, each) for each in _below(size))
        if sizes.count(size) > 1:
            for each in _below(size):
                yield script._replace(sizes=tuple(each if n == size else n for n in sizes))
    if edit:
        yield from (script._replace(edit=edit._replace(value=n)) for n in _below(edit.value))


def _simpler_choices(choices: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    taken = [position for position, choice in enumerate(choices) if choice]
    yield from (choices[:position] for position in taken)
    for position in taken:
        for lower in dict.fromkeys([0, choices[position] // 2, choices[position] - 1]):
            yield (*choices[:position], lower, *choices[position + 1 :])


def _below(size: int) -> Iterator[int]:
    yield from range(min(size, _TRIED_IN_ORDER))
    if size > _TRIED_IN_ORDER:
        yield from (size // divisor for divisor in (5, 3, 2))
        yield from (size - 2**bit for bit in reversed(range(size.bit_length())))
