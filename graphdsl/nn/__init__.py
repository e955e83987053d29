"""Neural network functions. Channels come last, and a kernel is `[*window, in, out]`."""

from graphdsl._util.exports import declare_exports
from graphdsl.nn.activations import (
    gelu as gelu,
    log_softmax as log_softmax,
    relu as relu,
    sigmoid as sigmoid,
    silu as silu,
    softmax as softmax,
)
from graphdsl.nn.attention import attention as attention
from graphdsl.nn.batch_norm_layer import BatchNormLayer as BatchNormLayer
from graphdsl.nn.convolution import conv as conv, conv_transpose as conv_transpose
from graphdsl.nn.labels import cross_entropy as cross_entropy, one_hot as one_hot
from graphdsl.nn.normalisation import (
    batch_norm as batch_norm,
    layer_norm as layer_norm,
    rms_norm as rms_norm,
)
from graphdsl.nn.pooling import avg_pool as avg_pool, max_pool as max_pool
from graphdsl.nn.positions import rotary_embedding as rotary_embedding
from graphdsl.nn.regularisation import dropout as dropout

declare_exports(globals())
