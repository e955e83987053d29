"""The public strategies."""

from collections.abc import Sequence

from hypothesis import assume, reject, strategies as st

from graphdsl.ir.locations import misuse
from graphdsl.ir.opdef.op import Op, registry
from graphdsl.ir.operands import prepare
from graphdsl.ir.types.shapes import Shape
from graphdsl.testing import mutation
from graphdsl.testing.blame import blamed
from graphdsl.testing.case import Case
from graphdsl.testing.draws import Drawer
from graphdsl.testing.finite_differences import NOT_THE_SLOPE, Smooth
from graphdsl.testing.long_axes import Stretcher
from graphdsl.testing.random_graphs import Grower


@st.composite
def shapes(draw: st.DrawFn, min_rank: int = 0, max_rank: int = 4, symbolic: bool = True) -> Shape:
    """A Hypothesis strategy for Shapes with `min_rank` to `max_rank` axes.

    Most sizes are small, with 0 and 1 among them, and now and then one is up to 100. If `symbolic`,
    some are named sizes, with or without bounds, or expressions in those.

    >>> from hypothesis import find
    >>> from graphdsl.testing import shapes
    >>> find(shapes(min_rank=2, symbolic=False), lambda shape: True).rank
    2
    """
    g = Stretcher(draw)
    sizes = g.shape(min_rank, max(min_rank, max_rank))
    return Shape(sizes if symbolic else map(g.value_of, sizes))


def op_cases(
    op_class: type[Op], valid: bool = True, *, smooth: bool = False
) -> st.SearchStrategy[Case]:
    """A Hypothesis strategy for Cases that use one op, as its `sample` method draws it.

    If not `valid`, each case is corrupted so that validation or the run must refuse it. A `smooth`
    case is in float64 and away from ties, for `check_gradients`. Other valid cases now and then
    have one size of up to 100. A class with no `sample` is a ValidationError.
    """
    _check_can_sample(op_class)
    if not valid:
        return _invalid_cases(op_class)
    return _valid_cases(op_class, Smooth) if smooth else _stretched_cases(op_class)


def small_cases(op_class: type[Op]) -> st.SearchStrategy[Case]:
    """Valid uses of an op with no long axis."""
    _check_can_sample(op_class)
    return _valid_cases(op_class, Drawer)


def _check_can_sample(op_class: type[Op]) -> None:
    if not (isinstance(op_class, type) and issubclass(op_class, Op) and op_class.defines("sample")):
        raise misuse(f"{op_class!r} is not an op class with a sample() method")


@st.composite
def _valid_cases(draw: st.DrawFn, op_class: type[Op], drawer: type[Drawer]) -> Case:
    g = drawer(draw)
    with blamed(g.dims):
        return g.case(g.evaluate(g.graph.scope.add(op_class.sample(g))))


@st.composite
def _stretched_cases(draw: st.DrawFn, op_class: type[Op]) -> Case:
    g = Stretcher(draw)
    with blamed(g.dims):
        return g.use(op_class)


def _valid_use(draw: st.DrawFn, op_class: type[Op]) -> mutation.Use:
    g = Drawer(draw)
    with blamed(g.dims):
        spec, inputs = prepare(g.graph.scope, op_class.sample(g))
    return spec.with_sizes(g.value_of), [g.values[x] for x in inputs]


@st.composite
def _invalid_cases(draw: st.DrawFn, op_class: type[Op]) -> Case:
    g, use = Drawer(draw), _valid_use(draw, op_class)
    mutants = [] if use[0].regions else mutation.mutants(*use)  # a region's sizes would not follow
    misshapen = [each for each in mutants if mutation.numpy_result(each) is None]
    if not misshapen or g.choice([False, False, True]):
        misshapen = [
            each for each in mutation.retyped(*use) if mutation.rules_refuse(each)
        ] or misshapen
    if not misshapen:
        reject()
    case = mutation.declare(g, g.choice(misshapen), None)
    assume(case.fetches or any(op.signature.fault for op in case.graph.operations))
    return case


@st.composite
def near_cases(draw: st.DrawFn, op_class: type[Op]) -> Case:
    """Uses that are one small change away from a valid one. NumPy says which are still valid."""
    g, use = Drawer(draw), _valid_use(draw, op_class)
    near = g.choice([use, *mutation.mutants(*use)])
    return mutation.declare(
        g, near, mutation.numpy_result(near), incomplete=g.choice([False, False, True])
    )


@st.composite
def retyped_cases(draw: st.DrawFn, op_class: type[Op]) -> Case:
    """Uses at other dtypes than the sample's. The op's rules are free to refuse them."""
    g, use = Drawer(draw), _valid_use(draw, op_class)
    near = g.choice(mutation.retyped(*use) or [use])
    return mutation.declare(
        g, near, None if mutation.rules_refuse(near) else mutation.numpy_result(near)
    )


class _SmoothGrower(Smooth, Grower):
    pass


@st.composite
def graphs(
    draw: st.DrawFn,
    max_ops: int = 10,
    ops: Sequence[type[Op]] | None = None,
    *,
    smooth: bool = False,
) -> Case:
    """A Hypothesis strategy for Cases whose graphs are valid and random.

    Each graph has from 1 to `max_ops` ops, not counting their inputs. `ops` lists the op classes to
    draw from, by default every built-in one that has a `sample`. `smooth` is as in `op_cases`.
    """
    choices = ops or sorted(
        filter(lambda op: op.is_builtin() and op.defines("sample"), registry.values()),
        key=lambda op: op.OP_NAME,
    )
    for op_class in ops or ():
        _check_can_sample(op_class)
    if smooth and not ops:
        choices = [op for op in choices if op.OP_NAME not in NOT_THE_SLOPE]
    g = _SmoothGrower(draw) if smooth else Grower(draw)

    @st.composite
    def step(draw_step: st.DrawFn) -> None:
        g.draw = draw_step
        with blamed(g.dims):
            g.grow(g.choice(choices))

    # As a list, the steps can be deleted one by one while a failure shrinks.
    draw(st.lists(step(), min_size=1, max_size=max_ops))
    used = {x for operation in g.graph.operations for x in operation.inputs}
    return g.case([x for x in g.results if x not in used])
