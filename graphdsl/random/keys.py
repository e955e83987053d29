"""Random bits, as a pure function of a key, the name of a stream, and a position."""

import hashlib
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from graphdsl.array.ranges import arange
from graphdsl.array.reshapes import reshape
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.builtin import ImplicitInput
from graphdsl.ir.opdef.constraints import Fault, not_negative, require, scalars
from graphdsl.ir.opdef.fields import SideInput, SizesAttr, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.regions import Region
from graphdsl.ir.scope import Scope
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, product

KEY = TensorType(dtypes.uint64, ())

# The constants of SplitMix64 (Steele, Lea and Flood), whose nth output needs only n.
_STEP, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def digest(text: str) -> int:
    data = text.encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def _mixed(z: Any) -> Any:
    z = (z ^ (z >> 30)) * _FIRST
    z = (z ^ (z >> 27)) * _SECOND
    return z ^ (z >> 31)


class RandomKey(ImplicitInput):
    """The uint64 scalar that seeds the random ops. Each run gets a new one, unless it is fed."""

    key: Output = result()

    def infer(self) -> TensorType:
        return KEY

    def obstacle_to(self, purpose: str) -> Fault | None:
        reason = "is the random key, and a module has no seed: list it among the inputs"
        return Fault(reason) if purpose == "export" else None


class Draw(Op, family=True):
    """Base of the random ops. With one `key`, different `stream` names give independent numbers."""

    key: SideInput
    shape: SizesAttr
    stream: str
    y: Output = result()

    def check(self) -> None:
        require(self.key.dtype is KEY.dtype, f"a key is {KEY}, not {self.key.type}")
        scalars(self.key)
        not_negative(self.shape)

    def bits(self, part: str = "", shape: Sequence[Size] | None = None) -> Output:
        """Random uint64 values, in the op's own shape unless another is given."""
        shape = self.shape if shape is None else shape
        start = _mixed(self.key ^ digest(self.stream + part))
        positions = arange(1, product(*shape) + 1, dtype=dtypes.uint64)
        return reshape(_mixed(start + positions * _STEP), shape)

    def numpy_bits(self, key: Array, part: str = "", shape: Sequence[Size] | None = None) -> Array:
        sizes = np.empty(tuple(map(int, self.shape if shape is None else shape)), bool).shape
        if key.ndim:
            raise ValueError("a key is a scalar")
        start = _mixed(key[None] ^ digest(self.stream + part))
        steps = np.full(sizes, _STEP, np.uint64).cumsum()
        return np.asarray(_mixed(start + steps)).reshape(sizes)


class RandomBits(Draw):
    """Random uint64 values, decided by `key` and `stream`. Each can serve as another op's key."""

    def infer(self) -> TensorType:
        return TensorType(dtypes.uint64, self.shape)

    def expand(self, scope: Scope) -> Output:
        return self.bits()

    def reference(self, key: Array) -> Array:
        return self.numpy_bits(key)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(dtypes.uint64, ()), g.shape(), g.choice(["0", "a/1"]))


def key_of(scope: Scope) -> Output:
    """The random key of the scope's graph or region, made on first use.

    A region takes its key as a parameter, so that each call can have its own.
    """
    env = scope.env
    if isinstance(env, Region) and env.root is env:  # a draft, whose ops will be copied out
        return key_of(env.outer.scope)
    with env.lock:
        if env.random_key is None:
            env.random_key = (
                env.parameter(KEY, "key")
                if isinstance(env, Region)
                else RandomKey.create(env.scope).key
            )
        return env.random_key


def new_stream(scope: Scope) -> str:
    """A new stream name, numbered per name scope so that a draw elsewhere does not change it."""
    env, prefix = scope.env, scope.names.prefix
    with env.lock:
        env.streams[prefix] += 1
        around = env.scope.names.prefix.removesuffix("/").rpartition("/")[0]
        return f"{prefix.removeprefix(around).lstrip('/')}{env.streams[prefix]}"


def split(scope: Scope, shape: Sequence[Size] = ()) -> Output:
    """A new key, or a tensor of them, independent of the scope's own."""
    return RandomBits.create(scope.unnamed, key_of(scope), shape, new_stream(scope)).y
