"""Random tensors: new in each run, and the same sequence for the same `Session(seed=)`."""

from graphdsl._util.exports import declare_exports
from graphdsl.random.choices import categorical as categorical
from graphdsl.random.distributions import integers as integers, normal as normal, uniform as uniform

declare_exports(globals())
