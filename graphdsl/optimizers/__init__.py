"""Optimisers, which add the ops of a training step to a graph; clipping; and schedules."""

from graphdsl._util.exports import declare_exports
from graphdsl.optimizers.algorithms import (
    SGD as SGD,
    Adagrad as Adagrad,
    Adam as Adam,
    AdamW as AdamW,
)
from graphdsl.optimizers.clipping import (
    clip_by_global_norm as clip_by_global_norm,
    global_norm as global_norm,
)
from graphdsl.optimizers.schedules import warmup_cosine as warmup_cosine

declare_exports(globals())
