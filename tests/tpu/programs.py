"""What both the lowering for a TPU and its compiler are tried on."""

import numpy as np

import graphdsl as gd
from graphdsl import ops


def loop_of_unsampled_ops(iterator, debug_urls=()):
    """Nine turns that use every device op which has no samples. Each takes two infeed items."""
    v = gd.variable(np.zeros((8, 4), np.float32), sharding=["data"])

    def turn(i):
        scope = gd.current_scope()
        item = ops.InfeedDequeue.create(scope, gd.float32, [4]).output
        pair = ops.InfeedDequeueTuple.create(scope, [gd.int64, gd.bool], [[2], []]).outputs
        v.assign(v * 2), v.assign_add(item), v.scatter_add(iterator.get_next() % 8, item)
        ops.AssignScatter.create(scope, v.handle, [0, 0], v[0])
        ops.OutfeedEnqueue.create(scope, gd.sum(gd.ensure_shape(v, [gd.dim("rows", max=8), 4])))
        ops.OutfeedEnqueueTuple.create(scope, pair)
        ops.DebugNumericSummary.create(scope, v, "", "v", debug_urls, True)
        return i + 1

    turns = gd.while_loop(lambda i: i < 9, turn, (0,))
    return ops.NoOp.create(gd.current_scope().with_control_dependencies(turns)), v
