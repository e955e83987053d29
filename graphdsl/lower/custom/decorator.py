"""`lowers`, by which a user gives an op of their own a rule."""

from collections.abc import Callable
from typing import TypeVar

from graphdsl.ir.locations import caller, misuse
from graphdsl.ir.opdef.op import Op
from graphdsl.lower.custom.fragments import UserRule
from graphdsl.lower.registry import set_user_rule

F = TypeVar("F", bound=Callable[..., object])


def lowers(op_class: type[Op]) -> Callable[[F], F]:
    """A decorator that makes a function the rule which writes the StableHLO of your op.

    The rule takes an `Emitter`, the op at the sizes of one run, and an `HloValue` for each input.
    It returns a value for each output. A later rule for the same class replaces it.
    docs/lowering.md has the details.

    >>> class CubeRoot(gd.extend.Op):
    ...     x: gd.extend.Input
    ...     y: gd.Output = gd.extend.result()
    ...
    ...     def infer(self):
    ...         return gd.extend.expect(self.x, gd.extend.FLOAT)
    ...
    ...     def reference(self, x):
    ...         return np.cbrt(x)
    >>> @gd.extend.lowers(CubeRoot)
    ... def cube_root(b, op, x):
    ...     return b.op("cbrt", [x], x.type)
    >>> with gd.Graph() as graph:
    ...     x = gd.placeholder(gd.float32, [2])
    ...     "stablehlo.cbrt" in gd.to_stablehlo([x], [CubeRoot.create(graph.scope, x).y])
    True
    """
    if not (isinstance(op_class, type) and issubclass(op_class, Op)):
        raise misuse(f"lowers takes an op's class, not {op_class!r}", hint="write @lowers(MyOp)")
    if obstacle := _obstacle(op_class):
        raise misuse(f"it cannot be given a lowering rule, since {obstacle}", op_class.__name__)
    location = caller()

    def register(rule: F) -> F:
        if not callable(rule):
            raise misuse(f"a lowering rule is a function, not {rule!r}", op_class.OP_NAME)
        set_user_rule(op_class, UserRule(rule, location))
        return rule

    return register


def _obstacle(op_class: type[Op]) -> str:
    if op_class.is_builtin():
        return "it is built in: define an op of your own"
    if op_class.IS_FAMILY:
        return "it is a family: give each of its ops the rule"
    if op_class.SIZED_BY_DATA:
        return "data decides its sizes, and a program's are static"
    if op_class.EFFECTS != "none" or op_class.defines("effects_of"):
        return "it has effects, which XLA would be free to drop or to reorder"
    if op_class.schema.regions or op_class.HOLDS_VARIABLES:
        return "it takes regions or variables, and a rule is given only tensors"
    return ""
