"""Deep and wide graphs, and each job that must take them in linear time. A benchmark uses them."""

import contextlib
import gc
from dataclasses import dataclass
from unittest import mock

import numpy as np

import graphdsl as gd
from graphdsl.ir.check import inference
from graphdsl.ir.types.sizes import solver
from graphdsl.passes.expansion import expanded
from graphdsl.runtime.xla import link


@dataclass
class Model:
    graph: gd.Graph
    inputs: list
    output: gd.Output
    sizes: dict


def chain(length, changed=False):
    """`x + length * 0.25`, by literals, composites, scopes and control inputs. `changed` adds 1."""
    with gd.Graph() as graph:
        y = x = gd.placeholder(gd.float32, ("batch",), name="x")
        for turn in range(length // 4):
            y += 2 if changed and turn == length // 8 else 1
            with gd.name_scope("layer").with_control_dependencies([y]):
                y = gd.nn.relu(gd.maximum(y, x))
        return Model(graph, [x], gd.identity(y, name="y"), {"batch": 2})


def fan(width, changed=False):
    """A concat of inputs that each have a size of their own. `changed` negates one."""
    sizes = {f"n{i}": 2 for i in range(width)}
    with gd.Graph() as graph:
        xs = [gd.placeholder(gd.float32, (size,), name=f"x{i}") for i, size in enumerate(sizes)]
        parts = gd.ops.IdentityN.create(graph.scope, [-xs[0] if changed else xs[0], *xs[1:]]).ys
        with graph.scope.with_control_dependencies(xs):
            joined = gd.concat(parts)
        return Model(graph, xs, gd.identity(joined, name="y"), sizes)


def jobs(build, size, folder):
    """Each job by its name, in an order in which they can run. The last adds to the graph."""
    model, same, changed = build(size), build(size), build(size, changed=True)
    graph, xs, y = model.graph, model.inputs, model.output
    feeds = dict.fromkeys(xs, np.ones(2, np.float32))
    return {
        "build": lambda: build(size),
        "validate": lambda: gd.validate(graph),
        "print": lambda: str(graph),
        "save .gdsl": lambda: gd.save(graph, folder / "graph.gdsl"),
        "load .gdsl": lambda: gd.load(folder / "graph.gdsl"),
        "save .safetensors": lambda: gd.save(graph, folder / "graph.safetensors"),
        "load .safetensors": lambda: gd.load(folder / "graph.safetensors"),
        "extract": lambda: gd.extract(xs, [y]),
        "replace": lambda: gd.replace(graph, feeds),
        "inline": lambda: _inlined(graph, feeds),
        "simplify": lambda: gd.simplify(graph, [y]),
        "expand": lambda: expanded(graph),
        "freeze": lambda: gd.Session(graph, "numpy").freeze([y]),
        "diff, equal": lambda: gd.diff_graphs(graph, same.graph),
        "diff, changed": lambda: gd.diff_graphs(graph, changed.graph),
        "summarize": lambda: gd.summarize(graph, None),
        "to_networkx": graph.to_networkx,
        "draw": lambda: gd.draw(graph),
        "to_stablehlo": lambda: gd.to_stablehlo(xs, [y], model.sizes),
        "run with NumPy": lambda: gd.Session(graph, "numpy").run(y, feeds),
        "plan and lower for JAX": lambda: _lowered(graph, y, feeds),
        "gradients": lambda: gd.gradients(y, xs),
    }


def forget():
    """Empties the memos that hold all the answers for a small graph, but not for a large one."""
    inference._signatures.clear()
    solver.is_impossible.cache_clear()
    gc.collect()  # or the callbacks of weak tables could run during the job


def _inlined(graph, feeds):
    with gd.Graph() as outer:
        gd.inline(graph, feeds)
    return outer


class _Lowered(BaseException):
    """Ends a run where XLA would take over."""


def _lowered(graph, y, feeds):
    with mock.patch.object(link, "lowered", side_effect=_Lowered) as call:
        with contextlib.suppress(_Lowered):
            gd.Session(graph).run(y, feeds)
        return call.call_args.args[0].text
