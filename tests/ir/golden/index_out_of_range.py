import graphdsl as gd

with gd.Graph() as graph:
    ids = gd.placeholder(gd.int32, ("n",), name="ids")
    rows = gd.take(gd.constant([10, 20, 30], name="table"), ids)
gd.Session(graph).run(rows, {ids: [1, 5]})
