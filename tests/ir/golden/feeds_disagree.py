import numpy as np

import graphdsl as gd

with gd.Graph() as graph:
    x = gd.placeholder(gd.float32, ("batch", 3), name="x")
    y = gd.placeholder(gd.float32, ("batch", 3), name="y")
gd.Session(graph).run(x + y, {x: np.ones((2, 3)), y: np.ones((4, 3))})
