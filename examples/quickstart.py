"""Builds, dumps, validates and runs a small network. It needs no download."""

import numpy as np

import graphdsl as gd

rng = np.random.default_rng(0)


def dense(x: gd.Output, width: int, name: str) -> gd.Output:
    with gd.name_scope(name):
        w = gd.constant(rng.normal(size=(x.shape[-1], width)), gd.float32, name="w")
        return x @ w + gd.constant(np.zeros(width), gd.float32, name="b")


def main() -> None:
    with gd.Graph() as graph:
        images = gd.placeholder(gd.float32, ("batch", 4, 4), name="images")
        pixels = gd.reshape(images, ("batch", 16))
        hidden = gd.identity(gd.nn.relu(dense(pixels, 8, "layer1")), name="hidden")
        scores = gd.identity(gd.nn.softmax(dense(hidden, 3, "layer2")), name="scores")

    gd.validate(graph)
    print(graph)

    with gd.Session(graph) as session:
        print("\nScores for two images:")
        print(session.run(scores, {images: rng.random((2, 4, 4))}).round(3))

        print("\nAny tensor can be fed, and then only the ops after it run:")
        print(session.run("scores", {"hidden": np.zeros((1, 8))}).round(3))

        print("\nA feed that does not fit is explained:")
        try:
            session.run(scores, {images: rng.random((2, 4, 5))})
        except gd.InvalidArgumentError as error:
            print(error)


if __name__ == "__main__":
    main()
