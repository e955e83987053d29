"""`lower_for_all_sizes`, which writes a block as a module with `?` in its types."""

from graphdsl.ir.traversal import Block
from graphdsl.lower.convention import Convention
from graphdsl.lower.module import Module, module_text
from graphdsl.lower.symbolic.inputs import Inputs
from graphdsl.lower.symbolic.lowering import SymbolicLowering
from graphdsl.lower.target import Target
from graphdsl.lower.values import OPAQUE, Value


def lower_for_all_sizes(block: Block, inputs: Inputs, target: Target) -> Module:
    """Writes a block as a standalone module, whose arguments have the types in `inputs`."""
    b = SymbolicLowering(target, inputs)
    b.start_token()
    arguments = [
        Value(f"%arg{position}", inputs.given[x], origins=OPAQUE, varies=True)
        for position, x in enumerate(block.parameters)
    ]
    results = b.main(block, arguments)
    taken, given = ([x.type for x in each] for each in (arguments, results))
    convention = Convention(taken, [], [None] * len(taken), 0, False, [], given, has_status=False)
    text = module_text(b, arguments, results)
    return Module(
        text, convention, [], b.checks, [], [], inputs.solved | b.definitions, b.fragments
    )
