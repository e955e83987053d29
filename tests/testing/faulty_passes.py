"""Passes for the tests of the kit. Most have a fault that is easy to make."""

import operator

import numpy as np

import graphdsl as gd
from graphdsl import ops
from graphdsl.ir.opdef.signature import spec_of
from graphdsl.passes.copies import Copier, finish


def rewriting(rule):
    """The pass that replaces an op by `rule(op, new)`, where `new` gives a tensor's copy."""

    class Rewriter(Copier):
        def visit(self, old):
            with self.scope.with_sub_scope("rewritten"):
                made = rule(old, self.value)
            if made is None:
                self.copy(old)
            else:
                self.merge(old, self.add(old, spec_of(ops.Identity, {}), [made]))

    def function(graph, outputs):
        copier = Rewriter(gd.Graph(defer_errors=True).scope)
        copier.copy_all(graph.operations)
        return finish(copier, graph)

    return function


def dropping(op_class):
    return rewriting(lambda op, new: new(op.inputs[0]) if op.is_a(op_class) else None)


@rewriting
def merge_equal_writes(op, new):
    for other in op.env.operations if op.is_a(ops.AssignAdd) else ():
        is_equal = other.spec is op.spec and all(map(operator.is_, other.inputs, op.inputs))
        if other.position < op.position and is_equal:
            return new(other.outputs[0])
    return None


@rewriting
def subtract_self(op, new):
    is_match = op.is_a(ops.Subtract) and op.inputs[0] is op.inputs[1]
    return gd.zeros_like(new(op.inputs[0])) if is_match else None


@rewriting
def cancel_factor(op, new):
    if op.is_a(ops.Divide) and (top := op.inputs[0].op).is_a(ops.Multiply):
        x, y = top.inputs
        if y is op.inputs[1] and x.type == op.outputs[0].type:
            return new(x)
    return None


def adding_zero(negative):
    def rule(op, new):
        if op.is_a(ops.Add) and op.inputs[1].op.is_a(ops.Const):
            x, zero = op.inputs[0], op.inputs[1].op.attrs["value"]
            is_zero = (zero == 0).all() and (np.signbit(zero.astype(float)) == negative).all()
            if is_zero and x.dtype.kind == "float" and x.type == op.outputs[0].type:
                return new(x)
        return None

    return rewriting(rule)


def read_early(graph, outputs):
    """Moves a read up across the write just before it."""
    order = list(graph.operations)
    for i, (first, second) in enumerate(zip(graph.operations, graph.operations[1:], strict=False)):
        is_pair = first.is_a(ops.Assign, ops.AssignAdd) and second.is_a(ops.ReadVariable)
        if is_pair and first not in second.control_inputs:
            order[i : i + 2] = second, first
    copier = Copier(gd.Graph(defer_errors=True).scope)
    copier.copy_all(order)
    return finish(copier, graph)


FAULTY = {
    "merge_equal_writes": merge_equal_writes,
    "subtract_self": subtract_self,
    "cancel_factor": cancel_factor,
    "drop_transpose": dropping(ops.Transpose),
    "add_zero": adding_zero(negative=False),
    "drop_check_numerics": dropping(ops.CheckNumerics),
    "read_early": read_early,
}


def pasted(text):
    """The names that a printed case, or the part of an error from there on, defines."""
    names = {"gd": gd, "np": np}
    exec(str(text).rpartition("# The smallest case:")[2], names)
    return names
