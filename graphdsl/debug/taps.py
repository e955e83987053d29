"""The debug ops. Each computes a value from a tensor, and publishes it to the op's URLs."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from graphdsl.array import floats, reductions
from graphdsl.array.casts import astype
from graphdsl.array.reshapes import reshape
from graphdsl.debug import urls
from graphdsl.debug.probes import Probe
from graphdsl.debug.tfdbg.publisher import Publisher
from graphdsl.formats.tensorflow_dtypes import NUMBERS
from graphdsl.host.context import RunContext
from graphdsl.host.op import HostOp
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import Fault, expect, require
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.op import Effects
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import DATA, NUMBER_OR_BOOL, NUMERIC, Array, Family
from graphdsl.ir.types.shapes import TensorType

_DEVICE = re.compile(r"(/[a-z]{1,20}(:[A-Za-z0-9]{1,20}){1,2}){1,4}")


class Tap(HostOp, family=True):
    """An op that looks at a tensor. A device can compute its result; `publish` needs the host."""

    ROLE, STAYS_WITH_INPUT = "shows", True
    ACCEPTS: ClassVar[Family] = DATA

    input: Input
    output: Output = result()

    def check(self) -> None:
        expect(self.input, self.ACCEPTS)

    @property
    def is_gated(self) -> bool:
        """Whether `is_live` can ever be false."""
        return False

    @property
    def differs_by_process(self) -> bool:
        return self.is_gated

    def is_live(self) -> bool:
        return True

    def publish(self, run: RunContext, at: Operation, value: Array) -> None:
        raise NotImplementedError

    def kernel(self, run: RunContext, at: Operation, input: Array) -> Sequence[Array]:
        if isinstance(at, Probe) and not self.is_live():
            return [input]  # nothing reads a watch's result
        with np.errstate(all="ignore"):
            value = self.reference(input)
        self.publish(run, at, value)
        return [value]


class DebugOp(Tap, family=True):
    """The base of the taps that publish to `debug_urls`, with TensorFlow's attributes."""

    RESOURCE = Publisher

    device_name: str = ""
    tensor_name: str = ""
    debug_urls: Sequence[str] = ()
    gated_grpc: bool = False

    @classmethod
    def effects_of(cls, attrs: Mapping[str, Any]) -> Effects:
        return "writes" if attrs.get("debug_urls") else "none"

    @classmethod
    def attrs_for_replay(cls, attrs: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**attrs, "debug_urls": ()}  # the forward pass has already published

    def obstacle_to(self, purpose: str) -> Fault | None:
        is_refused = purpose == "export" and self.debug_urls
        return Fault("publishes to a debug URL, which a module cannot do") if is_refused else None

    @functools.cached_property
    def key(self) -> urls.Key:
        return urls.key_of(self.tensor_name, self.OP_NAME)

    def check(self) -> None:
        super().check()
        for url in self.debug_urls:
            urls.check_url(url)
        if self.debug_urls or self.tensor_name:
            urls.key_of(self.tensor_name, self.OP_NAME)
        require(
            not self.device_name or bool(_DEVICE.fullmatch(self.device_name)),
            f"device_name must be like '/job:a/task:0/device:CPU:0', not {self.device_name!r}",
        )

    def live_urls(self) -> list[str]:
        distinct = dict.fromkeys(self.debug_urls)
        return [url for url in distinct if urls.is_live(url, self.key, self.gated_grpc)]

    @property
    def is_gated(self) -> bool:
        return self.gated_grpc and all(map(urls.server_of, self.debug_urls))

    def is_live(self) -> bool:
        return bool(self.live_urls())

    def publish(self, run: RunContext, at: Operation, value: Array) -> None:
        if self.is_live() and not run.is_dry:
            run.once(at, lambda: run.resources[Publisher].publish(run, at, value))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(cls.ACCEPTS))


class DebugIdentity(DebugOp):
    """Gives its input, and publishes it."""

    def infer(self) -> TensorType:
        return self.input.type

    def expand(self, scope: Scope) -> Output:
        return self.input

    def reference(self, input: Array) -> Array:
        return input

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return dy


class DebugNanCount(DebugOp):
    """Gives the number of NaNs as `int64[1]`, and publishes it."""

    ACCEPTS = NUMERIC

    def expand(self, scope: Scope) -> Output:
        return reshape(reductions.sum(astype(floats.isnan(self.input), dtypes.int64)), [1])

    def reference(self, input: Array) -> Array:
        return np.array([np.isnan(input).sum()], np.int64)


UNHEALTHY = {"NaN": 2, "too low": 3, "too high": 7}
"""The positions of these counts in a numeric summary."""
FIGURES, DTYPE, SIZES = slice(8, 11), 12, 14
"""The positions in a summary of the minimum, maximum and mean; the dtype; and the first size."""


class DebugNumericSummary(DebugOp):
    """Gives counts, extremes, mean, variance and type as `float64[14 + rank]`, and publishes it."""

    ACCEPTS = NUMBER_OR_BOOL

    lower_bound: float = -math.inf
    upper_bound: float = math.inf
    mute_if_healthy: bool = False

    @property
    def bounds(self) -> tuple[float, float]:
        """The lower and upper bounds, rounded to float32. An infinite bound is disabled."""
        with np.errstate(over="ignore"):
            low, high = np.array([self.lower_bound, self.upper_bound], np.float32).tolist()
        return -math.inf if math.isinf(low) else low, math.inf if math.isinf(high) else high

    def infer(self) -> TensorType:
        require(not any(map(math.isnan, self.bounds)), "a bound cannot be NaN")
        return TensorType(dtypes.float64, [SIZES + len(self.input.shape)])

    def reference(self, input: Array) -> Array:
        x, (low, high) = input.astype(np.float64).ravel(), self.bounds
        finite = x[np.isfinite(x)]
        rest = finite[(finite > low) & (finite < high)]
        classes = [np.isnan(x), x <= low, rest < 0, rest == 0, rest > 0, (x >= high) & (x > low)]
        extremes = finite.min(initial=np.inf), finite.max(initial=-np.inf)
        moments = (finite.mean(), finite.var()) if finite.size else (np.nan, np.nan)
        type_ = NUMBERS[self.input.dtype.name], input.ndim, *input.shape
        return np.array([1, x.size, *map(np.sum, classes), *extremes, *moments, *type_], np.float64)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return None

    def publish(self, run: RunContext, at: Operation, value: Array) -> None:
        if not self.mute_if_healthy or value[list(UNHEALTHY.values())].any():
            super().publish(run, at, value)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        low, high = g.choice([-math.inf, -1.0, 2.0]), g.choice([math.inf, 0.0, 2.0])
        return cls(g.tensor(cls.ACCEPTS), lower_bound=low, upper_bound=high)
