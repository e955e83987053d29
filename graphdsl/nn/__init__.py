"""Neural network functions. Channels come last, and a kernel is `[*window, in, out]`."""

from graphdsl.nn.activations import gelu, log_softmax, relu, sigmoid, softmax
from graphdsl.nn.attention import attention
from graphdsl.nn.convolution import conv, conv_transpose
from graphdsl.nn.labels import cross_entropy, one_hot
from graphdsl.nn.normalisation import batch_norm, layer_norm
from graphdsl.nn.pooling import avg_pool, max_pool
from graphdsl.nn.regularisation import dropout

__all__ = [
    "attention",
    "avg_pool",
    "batch_norm",
    "conv",
    "conv_transpose",
    "cross_entropy",
    "dropout",
    "gelu",
    "layer_norm",
    "log_softmax",
    "max_pool",
    "one_hot",
    "relu",
    "sigmoid",
    "softmax",
]
