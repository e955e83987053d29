"""How a tensor is split over a mesh of devices."""

from typing import Any, Self

from graphdsl.array.builders import build
from graphdsl.ir.mesh import Mesh, Sharding, ShardingAttr, ShardingLike, check_sharding
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import ValueFault, expect
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import NUMERIC_OR_BOOL, Array
from graphdsl.ir.types.shapes import TensorType


class Shard(Op):
    """Returns `x`, split over the session's mesh as `sharding` says.

    With no mesh it does nothing.
    """

    IS_SHARDED = True

    x: Input
    sharding: ShardingAttr
    y: Output = result()

    def infer(self) -> TensorType:
        check_sharding(self.x, self.sharding)
        return expect(self.x, NUMERIC_OR_BOOL)

    def check_on(self, mesh: Mesh) -> None:
        mesh.check(self.x, self.sharding or ())

    def reference(self, x: Array) -> Array:
        if x.ndim < len(self.sharding or ()):
            raise ValueFault("it has too few axes")
        return x

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return shard(dy, self.sharding or ())

    def vmap(self, batch: Batch) -> Any:
        return batch.again(sharding=[None, *(self.sharding or ())])

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(NUMERIC_OR_BOOL)
        return cls(x, ["a", None, ("b", "c")][: len(x.shape)])


def shard(x: Operand, sharding: ShardingLike) -> Output:
    """Returns `x` with the same values and shape, split over the devices of the session's mesh.

    `sharding` has an entry for each axis of `x`: the name of a mesh axis, a tuple of names, or None
    to leave that axis whole, as axes past its end are. A mesh axis may be used once, and each split
    size must divide evenly among its devices. Without a mesh it has no effect.

    >>> with gd.Graph() as graph:
    ...     x = gd.placeholder(gd.float32, ("batch", 3))
    ...     rows = gd.shard(x, ("data", None))
    >>> session = gd.Session(graph, "numpy", mesh=gd.Mesh(data=2))
    >>> session.run(rows, {x: np.ones((4, 3))}).shape
    (4, 3)
    >>> session.run(rows, {x: np.ones((5, 3))})
    Traceback (most recent call last):
    graphdsl.errors.InvalidArgumentError: ...5 does not split evenly over the 2 devices...
    """
    return build(Shard, x, sharding)


def sharding_of(x: Output) -> Sharding | None:
    """The sharding of `x` if it is the output of a Shard or a variable, and otherwise None."""
    return x.op.attrs["sharding"] if x.op.op_class.IS_SHARDED else None
