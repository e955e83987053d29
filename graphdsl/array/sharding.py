"""How a tensor is split over a mesh of devices."""

from typing import Any, Self

from graphdsl.array.builders import build
from graphdsl.ir.mesh import Mesh, Sharding, ShardingAttr, ShardingLike, check_sharding
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import ValueFault, expect
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import NUMBER_OR_BOOL, Array
from graphdsl.ir.types.shapes import TensorType


class Shard(Op):
    """Gives its input, split over the session's mesh if there is one."""

    IS_SHARDED = True

    x: Input
    sharding: ShardingAttr
    y: Output = result()

    def infer(self) -> TensorType:
        check_sharding(self.x, self.sharding)
        return expect(self.x, NUMBER_OR_BOOL)

    def check_on(self, mesh: Mesh) -> None:
        mesh.check(self.x, self.sharding or ())

    def reference(self, x: Array) -> Array:
        if x.ndim < len(self.sharding or ()):
            raise ValueFault("it has too few axes")
        return x

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return shard(dy, self.sharding or ())

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(NUMBER_OR_BOOL)
        return cls(x, ["a", None, ("b", "c")][: len(x.shape)])


def shard(x: Operand, sharding: ShardingLike) -> Output:
    """`x` with each axis split over the mesh's axis of that name, or over several, or None."""
    return build(Shard, x, sharding)


def sharding_of(x: Output) -> Sharding | None:
    """What the op that makes `x` declares: a Shard, or a variable."""
    return x.op.attrs["sharding"] if x.op.op_class.IS_SHARDED else None
