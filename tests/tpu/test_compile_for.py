"""What `compile_for` refuses before it starts the compiler. test_tpu_compiler.py has the rest."""

import importlib.util

import pytest
from helpers import floats, next_line

import graphdsl as gd


@pytest.mark.parametrize("target", ["v9:2x2", "v5e", "v5e:3x3", "v4:2x2", "v5e:16x32", None])
def test_an_unknown_target_lists_the_known_ones(graph, target):
    with pytest.raises(gd.InvalidArgumentError, match="v4:2x2x1, v5e:2x2, v5p:2x2x1, v6e:2x2"):
        gd.compile_for(target, [], [gd.constant(1)])


def test_a_missing_extra_gives_the_command(graph, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(gd.UnavailableError, match=r'pip install "\.\[tpu\]"'):
        gd.compile_for("v5e:2x2", [], [gd.constant(1)])


def test_what_a_tpu_cannot_do_is_reported_at_the_users_line(graph):
    x = gd.placeholder(gd.int64, (2, 2))
    line = next_line()
    product, found = gd.einsum("ij,jk", x, x), gd.nonzero(x)[0]
    with pytest.raises(gd.UnimplementedError, match=f":{line}: Einsum: a TPU has no matrix"):
        gd.compile_for("v5e:2x2", [x], [product])
    with pytest.raises(gd.UnimplementedError, match=f":{line}: Nonzero: this op runs on the host"):
        gd.compile_for("v5e:2x2", [x], [found])


def test_sizes_are_needed_and_must_suit_the_mesh(graph):
    y = gd.shard(x := floats("n"), ["data"])
    with pytest.raises(gd.InvalidArgumentError, match="dims must give a value for n"):
        gd.compile_for("v5e:2x2", [x], [y])
    for fed in (x, y):
        with pytest.raises(gd.InvalidArgumentError, match="6 does not split evenly"):
            gd.compile_for("v5e:2x2", [fed], [y + 1], {"n": 6}, gd.Mesh(data=4))
