"""Large tables of embeddings, with TensorFlow's TPUEmbedding protocol, on any JAX device."""

from graphdsl._util.exports import declare_exports
from graphdsl.embedding.config import Config as Config, Feature as Feature, Table as Table
from graphdsl.embedding.description import describe as describe
from graphdsl.embedding.layer import Bags as Bags, Layer as Layer
from graphdsl.embedding.optimizers import (
    FTRL as FTRL,
    SGD as SGD,
    Adagrad as Adagrad,
    Adam as Adam,
    Dynamic as Dynamic,
)

declare_exports(globals())
