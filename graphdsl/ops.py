"""Every op class, under its OP_NAME. `ops.pyi` lists them for type checkers and editors."""

from graphdsl import _namespace, data, debug, embedding, queues  # noqa: F401  (they define the ops)
from graphdsl.array import subscript  # noqa: F401
from graphdsl.embedding import enqueue_ops, setup_ops, step_ops  # noqa: F401
from graphdsl.ir.opdef.op import registry

__all__ = [name for name, op_class in sorted(registry.items()) if op_class.is_builtin()]
globals().update({name: registry[name] for name in __all__})
