"""Solving a batch of positive definite systems by their Cholesky factors."""

import jax
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve

import graphdsl as gd
from benchmarks.timing import compare

with gd.Graph() as graph:
    a = gd.placeholder(gd.float32, ("batch", "n", "n"))
    b = gd.placeholder(gd.float32, ("batch", "n", "k"))
    x = gd.linalg.cholesky_solve(gd.linalg.cholesky(a), b)
compiled = gd.Session(graph, buckets=False).compile([a, b], [x])
jitted = jax.jit(lambda a, b: (cho_solve(cho_factor(a, lower=True), b),))

rng = np.random.default_rng(0)
for batch, n, k in [(4096, 8, 1), (256, 64, 1), (256, 64, 16), (8, 512, 16)]:
    roots = rng.normal(size=(batch, n, n))
    arrays = roots @ roots.mT / n + np.eye(n), rng.normal(size=(batch, n, k))
    given = [jax.device_put(each.astype(np.float32)) for each in arrays]
    np.testing.assert_allclose(compiled(*given)[0], jitted(*given)[0], atol=1e-4)
    compare(
        f"Cholesky solve, {batch} matrices of {n} x {n}, {k} columns / jax.jit",
        lambda given=given: compiled(*given)[0].block_until_ready(),
        lambda given=given: jitted(*given)[0].block_until_ready(),
        rounds=21,
        calls=5,
    )
