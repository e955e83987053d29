"""Fits a Gaussian process to noisy data, by gradient descent. It needs no download."""

import math
from typing import NamedTuple

import numpy as np

import graphdsl as gd


class Fit(NamedTuple):
    amplitude: float
    length: float
    noise: float
    log_likelihood: float
    mean: np.ndarray
    deviation: np.ndarray


def observations(count: int = 60) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.uniform(-4, 4, (count, 1))
    return x, np.sin(2 * x[:, 0]) + rng.normal(0, 0.2, count)


def fit(x: np.ndarray, y: np.ndarray, queries: np.ndarray, steps: int = 400) -> Fit:
    """Maximises the marginal likelihood of `y`, and predicts the function at `queries`."""
    with gd.Graph() as graph:
        points = gd.placeholder(gd.float64, ("n", "features"), name="points")
        targets = gd.placeholder(gd.float64, ("n",), name="targets")
        new = gd.placeholder(gd.float64, ("m", "features"), name="new")
        # Descending on their logarithms keeps the three settings positive.
        amplitude, length, noise = gd.unstack(gd.exp(gd.variable(np.zeros(3), name="logs")))

        def covariance(a: gd.Output, b: gd.Output) -> gd.Output:
            squares = gd.sum((a[:, None] - b) ** 2, axis=-1)
            return amplitude**2 * gd.exp(-squares / (2 * length**2))

        n = points.shape[0]
        factor = gd.linalg.cholesky(
            covariance(points, points) + noise**2 * gd.eye(n, dtype=gd.float64)
        )
        weights = gd.linalg.cholesky_solve(factor, targets)
        half_log_det = gd.sum(gd.log(gd.linalg.diagonal(factor) * math.sqrt(2 * math.pi)))
        log_likelihood = -(targets @ weights) / 2 - half_log_det
        step = gd.optimizers.Adam(0.05).minimize(-log_likelihood)

        between = covariance(points, new)
        explained = gd.sum(gd.linalg.solve_triangular(factor, between) ** 2, axis=0)
        mean, deviation = weights @ between, gd.sqrt(amplitude**2 - explained)

    with gd.Session(graph) as session:
        feeds = {points: x, targets: y, new: queries}
        for _ in range(steps):
            session.run(step, feeds)
        return Fit(*session.run([amplitude, length, noise, log_likelihood, mean, deviation], feeds))


def main() -> None:
    queries = np.linspace(-3, 6, 7)[:, None]
    found = fit(*observations(), queries)
    print(f"amplitude {found.amplitude:.3f}, length {found.length:.3f}, noise {found.noise:.3f}")
    print(f"log marginal likelihood {found.log_likelihood:.4f}\n")
    print("    x  sin(2x)  predicted")
    for (x,), mean, deviation in zip(queries, found.mean, found.deviation, strict=True):
        print(f"{x:5.1f}  {math.sin(2 * x):7.2f}  {mean:5.2f} ± {deviation:.2f}")


if __name__ == "__main__":
    main()
