"""The property that an op's type rules hold at large sizes too.

Each round plays the op's sample with tiny sizes, and then again with one or two of them large.
"""

import random
import warnings
from collections.abc import Iterator

from hypothesis import HealthCheck, Phase, given, settings, strategies as st

from graphdsl.ir.opdef.op import Op
from graphdsl.testing import mutation
from graphdsl.testing.draws import LARGEST_SMALL_SIZE
from graphdsl.testing.landmarks import landmarks
from graphdsl.testing.replays import NAMED, STATIC, Edit, Script
from graphdsl.testing.shrinking import shrink
from graphdsl.testing.trials import Trial, attempt

_LOW = (8, 9, 10, 12, 15, 16, 17, 17, 24, 31, 32, 33)
_MIDDLE = (48, 60, 63, 64, 65, 96, 100, 101, 120, 127, 128, 129)
_MULTIPLES_OF_64 = (64, 128, 192, 256)
_HIGH = (255, 257, 360, 511, 512, 513, 840, 960, 1000, 1001, 1023, 1024, 1025)
_HIGHEST = (2047, 2048, 2049, 4095, 4096, 4097, 5040, 10_001, 32_768, 65_535, 65_536, 65_537)

_STEEPEST_STEP = 8  # the most that a size grows by, from one at which the op was seen to be cheap
_SLOW_SECONDS = 0.1
_ROUNDS_TO_SHRINK = 50  # shrinking may spend as long on slow uses as a search of this many


def hold(op_class: type[Op], count: int) -> None:
    """Checks `count` samples at large sizes, and raises the smallest failure."""
    search = _Search(op_class, count)
    for seed in _seeds(count):
        for trial in search.round(random.Random(f"{op_class.OP_NAME} {seed}")):
            if trial.error:
                smallest = shrink(trial, _Search(op_class, _ROUNDS_TO_SHRINK).attempt)
                error = smallest.error or trial.error
                if smallest.case:
                    error.add_note(f"Falsifying example: case={smallest.case!r}")
                raise error
    if search.has_tried_large and not search.has_checked_large:
        reason = "its sample fails, its reference refuses the elements, or it costs too much"
        warnings.warn(f"{op_class.OP_NAME} was not checked at large sizes: {reason}", stacklevel=3)


def _seeds(count: int) -> list[int]:
    """Seeds from Hypothesis, so that its profile decides whether runs repeat."""
    seeds: list[int] = []

    @settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.integers(0, 2**64 - 1))
    def collect(seed: int) -> None:
        seeds.append(seed)

    collect()
    return seeds


class _Search:
    """Chooses the scripts to try, and stops once slow ones have used up its time."""

    def __init__(self, op_class: type[Op], count: int) -> None:
        self.op_class = op_class
        self.seconds_left = max(2 * count * _SLOW_SECONDS, 3.0)
        self.has_tried_large = self.has_checked_large = False

    def attempt(self, script: Script, rng: random.Random | None = None) -> Trial | None:
        if self.seconds_left <= 0:
            return None
        trial = attempt(self.op_class, script, rng)
        if max(trial.script.sizes, default=0) > LARGEST_SMALL_SIZE:
            self.has_tried_large = True
            self.has_checked_large |= trial.case is not None
        if trial.seconds > _SLOW_SECONDS:
            self.seconds_left -= trial.seconds
            trial.is_costly = True
        return trial

    def round(self, rng: random.Random) -> Iterator[Trial]:
        first = self.attempt(Script(form=NAMED), rng)
        if first is None:
            return
        yield first
        has_regions = bool(self.op_class.schema.regions)
        # A use with regions cannot be declared again with integers, so it is drawn with them.
        forms = [NAMED, STATIC if has_regions else NAMED, NAMED, rng.randrange(2, 2**16)]
        base = first.script._replace(form=rng.choice(forms))
        marks = landmarks(first.signature) if first.signature else []
        positions = rng.sample(range(len(base.sizes)), min(len(base.sizes), 2))
        cheap = []
        for position in positions:
            for trial in self._climb([base.with_size(position, n) for n in _sizes(rng, marks)]):
                yield trial
                if not trial.is_costly and max(trial.script.sizes, default=0) <= max(_HIGH):
                    cheap.append(trial)
        if len(positions) == 2 and cheap:
            low, middle = rng.choice(_LOW), rng.choice(_MIDDLE)
            pairs = (low, rng.choice(_LOW)), (middle, rng.choice([middle, *_MIDDLE[:5]]))
            yield from self._climb(
                [base.with_size(positions[0], a).with_size(positions[1], b) for a, b in pairs]
            )
        if not has_regions:
            yield from self._edits(rng, first, cheap, marks)

    def _edits(
        self, rng: random.Random, first: Trial, cheap: list[Trial], marks: list[int]
    ) -> Iterator[Trial]:
        """Uses that no drawn size leads to, of which the reference says whether they are valid."""
        for trial in rng.sample(cheap, min(len(cheap), 2)):  # a long axis that is one off
            values = mutation.integers(trial.use) if trial.use else []
            if long := [each for each in enumerate(values) if each[1] > LARGEST_SMALL_SIZE]:
                place, value = rng.choice(long)
                edit = Edit(place, value + rng.choice([-1, 1]))
                yield from self._climb([trial.script._replace(edit=edit)])
        # An attribute, or an axis that the sample drew some other way than by `size`.
        trial = rng.choice([first, *cheap[:2]])
        if trial.use and (values := mutation.integers(trial.use)):
            place = rng.randrange(len(values))
            sizes = _sizes(rng, marks)[: 2 if first.script.sizes else None]
            yield from self._climb(
                [trial.script._replace(edit=Edit(place, n, with_equals=True)) for n in sizes]
            )

    def _climb(self, scripts: list[Script]) -> Iterator[Trial]:
        """Tries ever larger scripts, until one is costly."""
        for script in scripts:
            if (trial := self.attempt(script)) is None:
                return
            yield trial
            if trial.is_costly:
                return


def _sizes(rng: random.Random, marks: list[int]) -> list[int]:
    """Some large sizes in rising order, of which a few are around the op's own integers."""
    chosen = {rng.choice(_LOW), rng.choice(_MULTIPLES_OF_64), rng.choice(_MIDDLE + _HIGH)}
    if rng.random() < 0.15:
        chosen.add(rng.choice(_HIGHEST))
    if large := [mark for mark in marks if mark > LARGEST_SMALL_SIZE]:
        mark = rng.choice(large)
        chosen |= {mark, mark + 1, rng.choice([mark - 1, 2 * mark, 2 * mark + 1])}
    if marks and rng.random() < 0.3:
        chosen.add(rng.choice(marks) * rng.choice(_LOW) + rng.choice([-1, 0, 1]))
    rising = [LARGEST_SMALL_SIZE]
    for size in sorted(chosen):
        while size > rising[-1] * _STEEPEST_STEP:
            rising.append(rising[-1] * _STEEPEST_STEP + 1)
        if size > rising[-1]:
            rising.append(size)
    return rising[1:]
