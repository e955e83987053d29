"""Large tables of embeddings, with TensorFlow's TPUEmbedding protocol, on any JAX device."""

from graphdsl.embedding.config import Config, Feature, Table
from graphdsl.embedding.description import describe
from graphdsl.embedding.layer import Bags, Layer
from graphdsl.embedding.optimizers import FTRL, SGD, Adagrad, Adam, Dynamic

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "Adam",
    "Bags",
    "Config",
    "Dynamic",
    "Feature",
    "Layer",
    "Table",
    "describe",
]
