"""A transformer's layers, written out from primitives in the ways that people write them."""

import math

import graphdsl as gd


class Layers:
    SPELLINGS = 3

    def __init__(self, spelling):
        self.spelling = spelling

    def layer_norm(self, x, scale, offset, epsilon):
        def mean(y):
            return gd.mean(y, axis=-1, keepdims=True)

        if self.spelling == 0:  # as exporters of ONNX do
            centred = x - mean(x)
            return centred / gd.sqrt(mean(centred**2) + epsilon) * scale + offset
        if self.spelling == 1:
            variance = gd.var(x, axis=-1, keepdims=True)
            return scale * (x - mean(x)) / gd.sqrt(variance + epsilon) + offset
        centred = x - gd.sum(x, axis=2, keepdims=True) / x.shape[-1]
        variance = gd.sum(centred * centred, axis=-1, keepdims=True) / x.shape[-1]
        return offset + scale * (centred * (1 / gd.sqrt(epsilon + variance)))

    def gelu(self, x):
        if self.spelling == 0:
            return x * (gd.erf(x / 1.4142135381698608) + 1) * 0.5
        if self.spelling == 1:
            return 0.5 * x * (1 + gd.erf(x / gd.sqrt(2.0)))
        return 0.5 * x * (1 + gd.tanh(0.797885 * (x + 0.044715 * x**3)))

    def attention(self, query, key, value, bias):
        depth = query.shape[-1]
        if self.spelling == 0:
            scores = query @ gd.transpose(key, (0, 1, 3, 2)) / math.sqrt(depth) + bias
        else:
            scores = bias + depth**-0.5 * (query @ key.mT)
        if self.spelling == 2:
            return gd.nn.softmax(scores, axis=3) @ value
        weights = gd.exp(scores - gd.max(scores, axis=-1, keepdims=True))
        return weights / gd.sum(weights, axis=-1, keepdims=True) @ value
