"""Neural network functions. Channels come last, and a kernel is `[*window, in, out]`."""

from graphdsl.nn.activations import gelu, log_softmax, relu, sigmoid, softmax
from graphdsl.nn.convolution import conv
from graphdsl.nn.normalisation import layer_norm

__all__ = ["conv", "gelu", "layer_norm", "log_softmax", "relu", "sigmoid", "softmax"]
