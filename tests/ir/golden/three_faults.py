import graphdsl as gd

with gd.Graph(defer_errors=True) as graph:
    x = gd.placeholder(gd.float32, ("batch", 7), name="x")
    w = gd.placeholder(gd.float32, (8, 3), name="w")
    a = gd.placeholder(gd.float32, (2, 5), name="a")
    b = gd.placeholder(gd.float32, (2, 6), name="b")
    logits = gd.nn.relu(x) @ w
    total = a + b
    grid = gd.reshape(a, (3, 3))
    loss = gd.sum(logits) + gd.sum(total @ grid)
gd.validate(graph)
