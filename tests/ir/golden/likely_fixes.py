import graphdsl as gd

with gd.Graph(defer_errors=True) as graph:
    x = gd.placeholder(gd.float32, (4, 7), name="x")
    w = gd.placeholder(gd.float32, (3, 7), name="w")
    labels = gd.placeholder(gd.int32, (4,), name="labels")
    product = x @ w
    centred = x - gd.mean(x, axis=1)
    weighted = x[:, 0] * labels
gd.validate(graph)
