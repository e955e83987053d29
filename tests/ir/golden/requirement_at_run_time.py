import numpy as np

import graphdsl as gd

with gd.Graph() as graph:
    x = gd.placeholder(gd.float32, ("batch", "n"), name="x")
    w = gd.constant(np.ones((8, 3), np.float32), name="w")
    logits = gd.nn.relu(x) @ w
gd.Session(graph).run(logits, {x: np.ones((2, 7))})
