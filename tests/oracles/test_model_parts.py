"""The ops and the optimiser of language models, against PyTorch."""

import numpy as np
import pytest
from helpers import run

import graphdsl as gd

pytestmark = pytest.mark.oracle


@pytest.mark.parametrize("causal", [False, True])
def test_a_layer_and_its_gradients(backend, causal):
    import torch
    from torch.nn import functional
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    random, shapes = np.random.default_rng(0), [(2, 6, 5, 8), (2, 2, 5, 8), (2, 2, 5, 3), (8,)]
    arrays = [random.normal(size=shape) for shape in [*shapes, *[(6, 5, 5)] * (not causal)]]

    def ours(*xs):
        query, key, value, scale, bias, *_ = *xs, None
        query, key = (
            gd.nn.rotary_embedding(x, np.arange(5)) for x in (gd.nn.rms_norm(query, scale), key)
        )
        y = gd.nn.silu(gd.nn.attention(query, key, value, bias=bias, causal=causal, grouped=True))
        return [y, *gd.gradients(y, xs)]

    xs = [torch.tensor(each, requires_grad=True) for each in arrays]
    query, key, value, scale, bias, *_ = *xs, None
    angles = torch.tensor(np.outer(np.arange(5), np.tile(1e4 ** (-np.arange(4) / 4), 2)))[None]
    query = functional.rms_norm(query, [8], scale, 1e-6)
    query, key = apply_rotary_pos_emb(query, key, angles.cos(), angles.sin())
    y = functional.silu(
        functional.scaled_dot_product_attention(
            query, key, value, bias, is_causal=causal, enable_gqa=True
        )
    )
    expected = [y.detach(), *torch.autograd.grad(y.sum(), xs)]
    for found, wanted in zip(run(backend, ours, *arrays), expected, strict=True):
        np.testing.assert_allclose(found, wanted.numpy(), atol=1e-11)


def test_adamw_with_clipping_and_a_cosine_schedule(graph, backend):
    import torch

    start = np.random.default_rng(0).normal(size=(2, 4))
    ours = [gd.variable(row) for row in start]
    theirs = [torch.tensor(row, requires_grad=True) for row in start]
    gradients = gd.gradients((ours[0] * ours[1] - 1) ** 2, graph.trainable_variables)
    step = gd.optimizers.AdamW(
        gd.optimizers.warmup_cosine(0, 0.1, 0, 20, 0.01), weight_decay=0.3
    ).apply_gradients(zip(gd.optimizers.clip_by_global_norm(gradients, 2), ours, strict=True))
    optimizer = torch.optim.AdamW(theirs, 0.1, weight_decay=0.3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, 0.01)
    session = gd.Session(graph, backend)
    for _ in range(20):
        session.run(step)
        optimizer.zero_grad()
        ((theirs[0] * theirs[1] - 1) ** 2).sum().backward()
        torch.nn.utils.clip_grad_norm_(theirs, 2)
        optimizer.step()
        schedule.step()
    np.testing.assert_allclose(session.run(ours), [x.detach().numpy() for x in theirs], atol=1e-6)
