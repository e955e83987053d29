"""Embedding steps through the raw ops, on random ragged batches, for tests and their oracles."""

import numpy as np

import graphdsl as gd
from graphdsl import embedding, ops

SIZE, WIDTH, BATCH = 11, 3, 6
OPTIMIZERS = [
    embedding.SGD(0.1),
    embedding.Adagrad(0.1),
    embedding.Adam(0.05, epsilon=1e-3, use_sum_inside_sqrt=False),
    embedding.FTRL(0.5, l1=0.3, l2=0.1, beta=0.2),
    embedding.FTRL(0.5, l1=0.3, l2=0.1, lr_power=-0.3, multiply_linear_by_lr=True),
]


def start(optimizer):
    values = np.random.default_rng(0).normal(size=(SIZE, WIDTH)).astype(np.float32)
    return [values, *(np.full_like(values, fill) for fill in optimizer.SLOTS.values())]


def batches(count):
    """Ids repeat, some samples have none, and the last id is never used."""
    random = np.random.default_rng(1)
    for _ in range(count):
        lengths = random.permutation([0, 0, 1, 2, *random.integers(1, 9, BATCH - 4)])
        samples = np.repeat(np.arange(BATCH), lengths)
        ids, weights = (
            random.integers(SIZE - 1, size=len(samples)),
            random.uniform(0.5, 2, len(samples)),
        )
        yield (
            samples,
            ids,
            weights.astype(np.float32),
            random.normal(size=(BATCH, WIDTH)).astype(np.float32),
        )


def transfer(verb, optimizer):
    return getattr(ops, f"{verb}TPUEmbedding{optimizer.OP_NAME}Parameters")


def train(optimizer, combiner, steps=20, shards=(1, 0), config=None, **options):
    """Each step's activations, and the table with its slots. The loss is a squared distance."""
    table = embedding.Table("t", SIZE, WIDTH, optimizer, num_features=1)
    config = config or embedding.Config([table], batch_size_per_tensor_core=BATCH)
    with gd.Graph() as graph, gd.Session(graph, **options) as session:
        scope, kinds = graph.scope, (gd.int32, gd.int64, gd.float32)
        fed = [
            *(gd.placeholder(kind, ["n"]) for kind in kinds),
            gd.placeholder(gd.float32, [BATCH, WIDTH]),
        ]
        enqueue = ops.EnqueueTPUEmbeddingSparseBatch.create(
            scope, *([x] for x in fed[:3]), "unspecified", device_ordinal=0, combiners=[combiner]
        )
        (found,) = ops.RecvTPUEmbeddingActivations.create(scope, 1, config).outputs
        send = ops.SendTPUEmbeddingGradients.create(scope, [found - fed[3]], [], config)
        session.run(ops.ConfigureTPUEmbedding.create(scope, config))
        own = (np.array_split(each, shards[0])[shards[1]] for each in start(optimizer))
        session.run(transfer("Load", optimizer).create(scope, *own, *shards, table_name="t"))
        activations = [
            session.run([found, enqueue, send], dict(zip(fed, batch, strict=True)))[0]
            for batch in batches(steps)
        ]
        return activations, session.run(
            transfer("Retrieve", optimizer).create(scope, 1, 0, 0).op.outputs
        )
