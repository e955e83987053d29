"""Checks JAX's default platform, such as a TPU: every op against NumPy, a mesh, and the queues.

It prints what differs, and exits with 1 if anything does.
"""

import argparse
import functools
from collections.abc import Callable

import jax
import numpy as np
import train_sharded

import graphdsl as gd
from graphdsl import ops
from graphdsl.testing import check_op


def training_on_a_mesh() -> None:
    model, count = train_sharded.build(layers=1), jax.device_count()
    batch, losses = next(train_sharded.batches(2 * count)), []
    for mesh in (None, gd.Mesh(data=max(count // 2, 1), model=min(count, 2))):
        with gd.Session(model.graph, mesh=mesh, precision="highest", seed=0) as session:
            step = [model.loss, model.step]
            own = np.split(batch, jax.process_count())[jax.process_index()] if mesh else batch
            losses.append([session.run(step, {model.tokens: own})[0] for _ in range(5)])
    np.testing.assert_allclose(*losses, rtol=1e-4)


def infeed_and_outfeed() -> None:
    def turn(i: gd.Output) -> gd.Output:
        item = ops.InfeedDequeue.create(gd.current_scope(), gd.int32, ()).output
        ops.OutfeedEnqueue.create(gd.current_scope(), item * item)
        return i + 1

    with gd.Graph() as graph, gd.Session(graph) as session:
        for n in range(3):
            session.run(ops.InfeedEnqueue.create(graph.scope, n, (), device_ordinal=0))
        session.run(gd.while_loop(lambda i: i < 3, turn, (0,)), timeout=300)
        get = ops.OutfeedDequeueV2.create(graph.scope, 0, gd.int32, ())
        np.testing.assert_equal([session.run(get, timeout=10) for _ in range(3)], [0, 1, 4])


def main() -> None:
    checks: dict[str, Callable[[], None]] = {
        "mesh": training_on_a_mesh,
        "queues": infeed_and_outfeed,
    }
    for name in ops.__all__:
        if getattr(ops, name).defines("sample"):
            checks[name] = functools.partial(check_op, getattr(ops, name), max_examples=5)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="mesh, queues or an op's name; by default all")
    names = parser.parse_args().names or list(checks)
    if unknown := set(names) - checks.keys():
        parser.error(f"there is no check called {', '.join(sorted(unknown))}")
    print(gd.Session(gd.Graph()))
    failed = 0
    for name in names:
        try:
            checks[name]()
        except (AssertionError, gd.GraphError) as error:
            failed += 1
            print(f"{name}: {error}", *getattr(error, "__notes__", ()), sep="\n", flush=True)
    print(f"{len(names) - failed} of {len(names)} checks passed")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
