"""Read by mypy, never run. A marked line must give that error, and no other line may give one."""

import numpy as np

import graphdsl as gd
from graphdsl import ops

scope = gd.Graph().scope
x: gd.Output = ops.Placeholder.create(scope, gd.float32, ("batch", None, 3)).output
y: gd.Output = ops.Softmax.create(scope, x, axis=1).y
summed = ops.Sum.create(scope, ops.Add.create(scope, x, 1.5), axis=(0, 1), keepdims=True)
ops.Concat.create(scope, [summed, np.ones((1, 1, 3))], axis=0)
ops.LayerNorm.create(scope, x, offset=y)
positions: gd.Output = ops.TopK.create(scope, x, k=gd.dim("k")).indices
z: gd.Output = gd.nn.relu(2 * x @ y.mT + 1)[0, ::2]

ops.Softmax.create(scope, x, axes=1)  # wrong: call-arg
ops.Softmax.create(scope, x, axis="last")  # wrong: arg-type
ops.MatMul.create(scope, x)  # wrong: call-arg
ops.Exp.create(scope, x, x)  # wrong: call-arg
ops.Exp.create(x, x)  # wrong: arg-type
ops.Exp.create(scope, None)  # wrong: arg-type
ops.Exp.create(scope, x, y=x)  # wrong: call-arg
ops.Concat.create(scope, x)  # wrong: arg-type
ops.Take.create(scope, x, x, mode="wrap")  # wrong: arg-type
missing = ops.TopK.create(scope, x, 3).scores  # wrong: attr-defined
count: int = ops.Exp.create(scope, x).y  # wrong: assignment
