"""Build a symbolic graph, check its shapes, lower it to StableHLO and run it with JAX."""

from graphdsl import (
    data as data,
    debug as debug,
    embedding as embedding,
    extend as extend,
    ops as ops,
    optimizers as optimizers,
)
from graphdsl._namespace import *  # noqa: F403
from graphdsl._util.exports import declare_exports
from graphdsl.analysis.differences import diff_graphs as diff_graphs
from graphdsl.analysis.drawings import draw as draw
from graphdsl.analysis.listings import listing as listing
from graphdsl.analysis.parts import find_ops as find_ops
from graphdsl.analysis.requirements import requirements as requirements
from graphdsl.analysis.summary import summarize as summarize
from graphdsl.array.array_api import __array_namespace_info__ as __array_namespace_info__
from graphdsl.autodiff.gradients import gradients as gradients
from graphdsl.autodiff.tangents import jvp as jvp
from graphdsl.errors import (
    CancelledError as CancelledError,
    DeadlineExceededError as DeadlineExceededError,
    Diagnostic as Diagnostic,
    FailedPreconditionError as FailedPreconditionError,
    GraphError as GraphError,
    InternalError as InternalError,
    InvalidArgumentError as InvalidArgumentError,
    LoadError as LoadError,
    NotFoundError as NotFoundError,
    OutOfRangeError as OutOfRangeError,
    ResourceExhaustedError as ResourceExhaustedError,
    UnavailableError as UnavailableError,
    UnimplementedError as UnimplementedError,
    ValidationError as ValidationError,
)
from graphdsl.formats.files import load as load, save as save
from graphdsl.formats.text.writer import dumps as dumps, loads as loads
from graphdsl.ir.eager import Eager as Eager
from graphdsl.ir.graph import Graph as Graph, validate as validate
from graphdsl.ir.mesh import Mesh as Mesh
from graphdsl.ir.nodes import Operation as Operation, Output as Output
from graphdsl.passes.extraction import extract as extract
from graphdsl.passes.inliner import inline as inline
from graphdsl.passes.replacement import replace as replace
from graphdsl.passes.rule import Rule as Rule, rewrite as rewrite
from graphdsl.passes.simplification import simplify as simplify
from graphdsl.passes.transformation import transform as transform
from graphdsl.passes.unfreezer import unfreeze as unfreeze
from graphdsl.profiling.profiler import profile as profile
from graphdsl.runtime.compile_cache import use_compile_cache as use_compile_cache
from graphdsl.runtime.export import to_jax as to_jax, to_stablehlo as to_stablehlo
from graphdsl.runtime.pipeline import DEFAULT_PIPELINE as DEFAULT_PIPELINE
from graphdsl.runtime.session import Session as Session
from graphdsl.tpu.report import compile_for as compile_for
from graphdsl.transforms.jacobians import jacobian as jacobian
from graphdsl.transforms.mapping import vmap as vmap

__array_api_version__ = "2024.12"

declare_exports(globals(), "__array_namespace_info__")

import typing as _typing  # noqa: E402

if _typing.TYPE_CHECKING:
    from graphdsl import rules as rules, testing as testing
else:  # hidden from type checkers, which would take any name to exist

    def __getattr__(name: str) -> object:
        """Imports on first use `testing`, which needs Hypothesis, and `rules`, which is slow."""
        if name not in ("rules", "testing"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import importlib

        return importlib.import_module(f"{__name__}.{name}")
