"""Trains a two-table recommender on generated clicks, and compares it with plain popularity.

Each user and each item has a hidden taste vector, and users click what suits them.
"""

import argparse

import numpy as np

import graphdsl as gd
from graphdsl.embedding import Adagrad, Layer, Table

USERS, ITEMS, TASTES, CLICKS = 2000, 500, 4, 30
WIDTH, BATCH, TOP = 16, 512, 10


def clicks(random: np.random.Generator) -> np.ndarray:
    """Distinct items for each user, in no order."""
    users, items = (random.normal(size=(count, TASTES)) for count in (USERS, ITEMS))
    liking = users @ items.T + random.normal(size=ITEMS) + random.gumbel(size=(USERS, ITEMS))
    return random.permuted(np.argsort(-liking)[:, :CLICKS], axis=1)


def hit_rate(scores: np.ndarray, seen: np.ndarray, held_out: np.ndarray) -> float:
    """How often a user's held-out click is among the best items that they have not yet seen."""
    scores = np.array(np.broadcast_to(scores, (USERS, ITEMS)), float)
    np.put_along_axis(scores, seen, -np.inf, axis=1)
    return float((np.argsort(-scores)[:, :TOP] == held_out[:, None]).any(axis=1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    steps, random = parser.parse_args().steps, np.random.default_rng(0)
    history = clicks(random)
    seen, held_out = history[:, 1:], history[:, 0]

    users = Table("users", USERS, WIDTH, Adagrad(0.3))
    items = Table("items", ITEMS, WIDTH, Adagrad(0.3))
    layer = Layer({"user": users, "candidates": items})
    with gd.Graph() as graph:
        user = gd.placeholder(gd.int32, ["batch"])
        candidates = gd.placeholder(gd.int32, ["batch", "count"])
        found = layer.lookup({"user": user, "candidates": candidates})
        scores = gd.vecdot(found["user"][:, None], found["candidates"])
        penalty = 0.02 * (
            gd.sum(gd.square(found["user"])) + gd.sum(gd.square(found["candidates"][:, 0]))
        )
        step = layer.minimize(gd.sum(gd.nn.cross_entropy(scores, gd.zeros_like(user))) + penalty)

    with gd.Session(graph, seed=0) as session:
        for _ in range(steps):
            chosen = random.integers(USERS, size=BATCH)
            offered = random.integers(ITEMS, size=(BATCH, 8))
            # The first candidate is one that the user clicked.
            offered[:, 0] = seen[chosen, random.integers(CLICKS - 1, size=BATCH)]
            session.run(step, {user: chosen, candidates: offered})
        everything = np.broadcast_to(np.arange(ITEMS), (USERS, ITEMS))
        learned = session.run(scores, {user: np.arange(USERS), candidates: everything})
    popularity = np.bincount(seen.ravel(), minlength=ITEMS)
    for name, each in (("popularity", popularity), ("embeddings", learned)):
        rate = hit_rate(each, seen, held_out)
        print(f"{name}: {rate:.1%} of held-out clicks are in the top {TOP}")


if __name__ == "__main__":
    main()
