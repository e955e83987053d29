import numpy as np

import graphdsl as gd

with gd.Graph() as graph:
    x = gd.placeholder(gd.float32, ("n",), name="x")
    three = x @ np.ones(3)
    four = x @ np.ones(4)
gd.validate(graph)
