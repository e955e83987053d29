"""Plants faults in graphdsl, one at a time, and counts how many `graphdsl.testing` finds.

    python tests/fuzz/planted_faults.py [--seed N] [--witnesses] [--no-control] [NAME ...]

Each fault goes into a temporary copy of the package, and each check runs in a process of its own,
with Hypothesis's default settings. The exit status is 0 only if every fault is found.
"""

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

PACKAGE = Path(__file__).resolve().parents[2] / "graphdsl"
MOST_SECONDS = 600
FAILED = 3  # an exit status that Python does not give for a crash or a bad import


class Planted(NamedTuple):
    name: str
    file: str
    """The path under `graphdsl/`."""
    old: str
    """Text that occurs in the file exactly once."""
    new: str
    check: str
    """An expression that calls the kit, in terms of `namespace()`. It raises on finding a fault."""
    witness: str = ""
    """An expression that is true without the fault and not with it, and does not use the kit."""


# fmt: off
FAULTS = [
    # Wrong at small sizes
    Planted(
        "diff-off-by-one", "array/cumulative.py",
        "for p in parts) - self.n, 0)", "for p in parts) - self.n, 1)",
        "check_op(ops.Diff)", "at(gd.diff(x(1))) == (0,)",
    ),
    Planted(
        "arange-rounds-down", "array/ranges.py",
        "max_size(-((self.start - self.stop) // self.step), 0)",
        "max_size((self.stop - self.start) // self.step, 0)",
        "check_op(ops.Arange)", "at(gd.arange(0, 5, 2)) == (3,)",
    ),
    Planted(
        "same-padding-rounds-down", "nn/windows.py",
        "return (self.size + self.stride - 1) // self.stride", "return self.size // self.stride",
        "check_op(ops.MaxPool)", "at(op(ops.MaxPool, x(1, 5, 1), [2], [2], 'SAME')) == (1, 3, 1)",
    ),
    Planted(
        "stack-wrong-axis", "array/joins.py",
        "shape.insert(axis, len(self.arrays))", "shape.insert(0, len(self.arrays))",
        "check_op(ops.Stack)", "at(gd.stack([x(3), x(3)], axis=1)) == (3, 2)",
    ),
    Planted(
        "eye-swapped-axes", "array/grids.py",
        "[self.rows, self.columns])\n\n", "[self.columns, self.rows])\n\n",
        "check_op(ops.Eye)", "at(gd.eye(2, 3)) == (2, 3)",
    ),
    Planted(
        "squeeze-missing-requirement", "array/reshapes.py",
        "require(equal(shape[axis], 1), reason, (self.x, axis))", "pass",
        "check_op(ops.Squeeze)", "refuses(lambda: gd.squeeze(x(2), 0))",
    ),
    Planted(
        "top-k-too-strict", "array/sorting.py",
        "require(size >= self.k,", "require(size > self.k,",
        "check_op(ops.TopK)", "at(op(ops.TopK, x(3), 3)) == (3,)",
    ),
    Planted(
        "searchsorted-wrong-dtype", "array/search.py",
        "TensorType(int32, self.x2.shape)", "TensorType(self.x2.dtype, self.x2.shape)",
        "check_op(ops.Searchsorted)", "gd.searchsorted(x(3), x(2)).dtype is gd.int32",
    ),
    Planted(
        "unique-least-count", "array/search.py",
        "unknown_size(min_size(size, 1), size)", "unknown_size(min_size(size, 2), size)",
        "check_op(ops.Unique)", "(op(ops.Unique, x(5)).shape[0] >= 2) is not True",
    ),
    Planted(
        "nonzero-bound-of-one-axis", "array/search.py",
        "unknown_size(max=product(*shape))", "unknown_size(max=shape[0])",
        "check_op(ops.Nonzero)", "(op(ops.Nonzero, x(2, 3)).shape[1] <= 5) is not True",
    ),
    Planted(
        "pad-symbolic-forgets-after", "array/padding.py",
        "[before + size + after for size,",
        "[before + size + (after if isinstance(size, int) else before) for size,",
        "check_op(ops.Pad)", "at(op(ops.Pad, x('n'), [(1, 2)]), n=3) == (6,)",
    ),
    # Wrong only past some size
    Planted(
        "concat-capped-at-16", "array/joins.py",
        "shape[axis] = total(x.shape[axis] for x in self.arrays)",
        "shape[axis] = total(min_size(x.shape[axis], 16) for x in self.arrays)",
        "check_op(ops.Concat)", "at(gd.concat([x(17), x(1)])) == (18,)",
    ),
    Planted(
        "transpose-capped-at-100", "array/reshapes.py",
        "[self.x.shape[axis] for axis in self.order])",
        "[min_size(self.x.shape[axis], 100) for axis in self.order])",
        "check_op(ops.Transpose)", "at(op(ops.Transpose, x(101, 2), None)) == (2, 101)",
    ),
    Planted(
        "top-k-capped-at-16", "array/sorting.py",
        "shape = [*batch, self.k]", "shape = [*batch, min_size(self.k, 16)]",
        "check_op(ops.TopK)", "at(op(ops.TopK, x(20), 17)) == (17,)",
    ),
    Planted(
        "one-hot-static-depth-in-a-byte", "nn/labels.py",
        "INTEGER).shape, self.depth])",
        "INTEGER).shape, self.depth % 256 if isinstance(self.depth, int) else self.depth])",
        "check_op(ops.OneHot)", "at(op(ops.OneHot, x(dtype=gd.int32), 300, gd.int32)) == (300,)",
    ),
    Planted(
        "linspace-symbolic-capped-at-5000", "array/ranges.py",
        "self.stop), [self.num])",
        "self.stop), [self.num if isinstance(self.num, int) else min_size(self.num, 5000)])",
        "check_op(ops.Linspace)",
        "at(op(ops.Linspace, x(), x(), x('n').shape[0]), n=5001) == (5001,)",
    ),
    Planted(
        "pad-width-capped-at-16", "array/padding.py",
        "[before + size + after for size,", "[min_size(before, 16) + size + after for size,",
        "check_op(ops.Pad)", "at(op(ops.Pad, x(1), [(17, 0)])) == (18,)",
    ),
    Planted(
        "conv-transpose-capped-at-100", "nn/convolution.py",
        "self.typed(slide.size for slide in self.axes)",
        "self.typed(min_size(slide.size, 100) for slide in self.axes)",
        "check_op(ops.ConvTranspose)",
        "at(op(ops.ConvTranspose, x(1, 101, 1), x(1, 1, 1), [1], 'SAME')) == (1, 101, 1)",
    ),
    Planted(
        "matmul-swaps-two-long-axes", "array/matrix_products.py",
        "[*batch, *left[-2:-1], *right[1:][-1:]])",
        "[*batch, *(m if len(m := [*left[-2:-1], *right[1:][-1:]]) < 2"
        " or any((n > 16) is not True for n in m) else m[::-1])])",
        "check_op(ops.MatMul)", "at(x(17, 2) @ x(2, 18)) == (17, 18)",
    ),
    Planted(
        "argmax-dtype-past-255", "array/search.py",
        "return TensorType(int32, reductions.reduced_shape(",
        "return TensorType(int64 if any((shape[i] > 255) is True for i in axes) else int32,"
        " reductions.reduced_shape(",
        "check_op(ops.Argmax)", "gd.argmax(x(256)).dtype is gd.int32",
    ),
    Planted(
        "nonzero-bound-capped-at-100", "array/search.py",
        "unknown_size(max=product(*shape))", "unknown_size(max=min_size(product(*shape), 100))",
        "check_op(ops.Nonzero)", "(op(ops.Nonzero, x(101)).shape[1] <= 100) is not True",
    ),
    Planted(
        "unique-bound-capped-at-16", "array/search.py",
        "unknown_size(min_size(size, 1), size)",
        "unknown_size(min_size(size, 1), min_size(size, 16))",
        "check_op(ops.Unique)", "(op(ops.Unique, x(17)).shape[0] <= 16) is not True",
    ),
    Planted(
        "sort-refuses-past-1024", "array/sorting.py",
        "axis_of(self.x, self.axis)\n        return expect(",
        "require(self.x.shape[axis_of(self.x, self.axis)] <= 1024, 'it is too long')\n"
        "        return expect(",
        "check_op(ops.Sort)", "at(gd.sort(x(1025))) == (1025,)",
    ),
    Planted(
        "matmul-unchecked-past-16", "array/matrix_products.py",
        "same_size((self.x1, -1),", "(left[-1] > 16) is True or same_size((self.x1, -1),",
        "check_op(ops.MatMul)", "refuses(lambda: x(17) @ x(18))",
    ),
    Planted(
        "split-unchecked-past-100", "array/joins.py",
        "require(equal(size % self.count, 0),",
        "require(equal(size % self.count, 0) | (size > 100),",
        "check_op(ops.Split)", "refuses(lambda: op(ops.Split, x(101), 2, 0))",
    ),
    Planted(
        "searchsorted-refuses-past-16", "array/search.py",
        "return TensorType(int32, self.x2.shape)",
        "require(self.x1.shape[0] <= 16, 'it is too long')\n"
        "        return TensorType(int32, self.x2.shape)",
        "check_op(ops.Searchsorted)", "at(gd.searchsorted(x(17), x(2))) == (2,)",
    ),
    Planted(
        "pool-stride-capped-at-16", "nn/windows.py",
        "- self.reach) // self.stride + 1", "- self.reach) // min(self.stride, 16) + 1",
        "check_op(ops.MaxPool)",
        "at(op(ops.MaxPool, x(1, 17, 1), [1], [17], 'VALID')) == (1, 1, 1)",
    ),
    # Wrong only at multiples
    Planted(
        "repeat-static-multiples-of-8", "array/repetition.py",
        "size * counts[0] if len(counts) == 1",
        "(size + (isinstance(size, int) and size > 0 and size % 8 == 0)) * counts[0]"
        " if len(counts) == 1",
        "check_op(ops.Repeat)", "at(op(ops.Repeat, x(8), [2], 0)) == (16,)",
    ),
    Planted(
        "cumulative-multiples-of-32", "array/cumulative.py",
        "+= self.include_initial",
        "+= self.include_initial * (1 - (n := shape[self.axis or 0]) // 32"
        " + max_size(n - 1, 0) // 32)",
        "check_op(ops.CumulativeSum)",
        "at(gd.cumulative_sum(x(32), include_initial=True)) == (33,)",
    ),
    Planted(
        "reshape-static-multiples-of-64", "array/reshapes.py",
        "[total // known if _is_rest(size)",
        "[(total - (isinstance(total, int) and total > 0 and total % 64 == 0)) // known"
        " if _is_rest(size)",
        "check_op(ops.Reshape)", "at(gd.reshape(x(64), [-1])) == (64,)",
    ),
    Planted(
        "slice-symbolic-multiples-of-64", "array/slicing.py",
        "shape.append(slice_length(item, size))",
        "shape.append(slice_length(item, size if isinstance(size, int)"
        " else size - size // 64 + max_size(size - 1, 0) // 64))",
        "check_op(ops.Slice)", "at(x('n')[1:], n=64) == (63,)",
    ),
    Planted(
        "conv-static-channels-past-a-multiple-of-32", "nn/convolution.py",
        "require(equal(made % groups, 0), reason, (kernel, -1))",
        "require(equal(made % groups, 0), reason, (kernel, -1))\n"
        "        require(not isinstance(made, int) or made < 32 or made % 32 != 1, reason)",
        "check_op(ops.Conv)", "at(op(ops.Conv, x(1, 1, 1), x(1, 1, 33))) == (1, 1, 33)",
    ),
    # In rewrite rules
    Planted(
        "times-one-is-times-zero", "passes/algebra.py",
        'lambda x: x * 1, _is_real)',
        'lambda x: x * 0, _is_real)',
        "check_rule(rules('x * 1'), seed=seed)",
    ),
    Planted(
        "zero-added-to-floats", "passes/algebra.py",
        'lambda x: x + 0, _is_exact)',
        'lambda x: x + 0)',
        "check_rule(rules('x + 0 on integers'), seed=seed)",
    ),
    Planted(
        "minus-zero-subtracted", "passes/algebra.py",
        'lambda x: x - 0)',
        'lambda x: x - -0.0, _is_float)',
        "check_rule(rules('x - 0'), seed=seed)",
    ),
    Planted(
        "backwards-slice-is-whole", "passes/algebra.py",
        'return is_forwards and build(',
        'return build(',
        "check_rule(rules('whole slice'), seed=seed)",
    ),
    Planted(
        "transposes-in-the-wrong-order", "passes/algebra.py",
        '[inner[axis] for axis in _order(x, second)]',
        '[_order(x, second)[axis] for axis in inner]',
        "check_rule(rules('two transposes'), seed=seed)",
    ),
    Planted(
        "square-transpose-dropped", "passes/algebra.py",
        '_order(x, axes) == list(range(len(x.shape)))',
        'build(Transpose, x, axes).shape == x.shape',
        "check_rule(rules('transpose in order'), seed=seed)",
    ),
    Planted(
        "casts-wrap-or-saturate", "passes/algebra.py",
        'return _holds_all(between, x.dtype) and is_alike',
        'return _holds_all(between, x.dtype)',
        "check_rule(rules('two casts'), seed=seed)",
    ),
    Planted(
        "float-holds-too-many-bits", "passes/algebra.py",
        '.nmant + 1))',
        '.nmant + 9))',
        "check_rule(rules('two casts'), seed=seed)",
    ),
    Planted(
        "unsigned-holds-negatives", "passes/algebra.py",
        'dtypes.limits(wide)[0] <= low and high',
        'high',
        "check_rule(rules('two casts'), seed=seed)",
    ),
    Planted(
        "softmax-on-the-last-axis", "passes/fusions.py",
        '        pattern,\n        lambda x, *, axis: softmax(x, axis[0]),',
        '        pattern,\n        lambda x, *, axis: softmax(x, -1),',
        "check_rule(rules('softmax (x - max, a / b)'), seed=seed)",
    ),
    Planted(
        "gelu-by-the-other-formula", "passes/fusions.py",
        'approximate=curve in _BY_TANH.values()',
        'approximate=False',
        "check_rule(rules('gelu (x ** 3, 0.5 * x * g)'), seed=seed)",
    ),
    Planted(
        "layer-norm-default-epsilon", "passes/fusions.py",
        ' else axis, epsilon=epsilon)',
        ' else axis)',
        "check_rule(rules('layer norm (d * d, a / b with sqrt)'), seed=seed)",
    ),
    Planted(
        "layer-norm-any-count", "passes/fusions.py",
        'return is_plain and is_mean and',
        'return is_plain and',
        "check_rule(rules('layer norm (d * d, a / b with sqrt, sums)'), seed=seed)",
    ),
    Planted(
        "attention-scale-inverted", "passes/fusions.py",
        'scaled(1.0, number)',
        'scaled(number, 1.0)',
        "check_rule(rules('attention (scores / d, unmasked)'), seed=seed)",
    ),
    Planted(
        "attention-mask-inverted", "passes/fusions.py",
        '~given["hidden"]',
        'given["hidden"]',
        "check_rule(rules('attention (scores, with its opposite)'), seed=seed)",
    ),
    Planted(
        "offset-taken-for-scale", "passes/fusions.py",
        'layer_norm(x, None, offset, **given)',
        'layer_norm(x, offset, **given)',
        "check_rule(rules(\"layer norm's offset\"), seed=seed)",
    ),
]
# fmt: on

# A fault may use these whether or not its file imports them.
IMPORTS = """
from graphdsl.ir.types.dtypes import int64
from graphdsl.ir.types.sizes.dims import max_size, min_size
"""


def namespace() -> dict[str, Any]:
    """The names that checks and witnesses use. Only a child process imports graphdsl."""
    import numpy as np

    import graphdsl as gd
    from graphdsl import testing

    def refuses(build: Callable[[], object]) -> bool:
        try:
            build()
        except gd.errors.ValidationError:
            return True
        return False

    return {name: getattr(testing, name) for name in testing.__all__} | {
        "gd": gd,
        "np": np,
        "ops": gd.ops,
        "x": lambda *shape, dtype=gd.float32: gd.placeholder(dtype, shape),
        "op": lambda op_class, *args: op_class.create(gd.current_scope(), *args).op.outputs[0],
        "at": lambda tensor, **sizes: tensor.shape.evaluate(sizes),
        "refuses": refuses,
        "rules": lambda name: [r for r in (*gd.rules.EXACT, *gd.rules.FUSIONS) if r.name == name],
    }


def child(kind: str, expression: str, seed: int) -> int:
    """Evaluates a check or a witness, and gives the exit status that says how it went."""
    import hypothesis.core

    names = namespace() | {"seed": seed}
    gd = names["gd"]
    assert Path(gd.__file__).is_relative_to(Path.cwd()), "this is not the copy of the package"
    hypothesis.settings.load_profile("default")  # Hypothesis picks another on a CI machine
    hypothesis.core.global_force_seed = seed
    try:
        if kind == "witness":
            with gd.Graph():
                assert eval(expression, names), "it is false"
        else:
            eval(expression, names)
    except (AssertionError, gd.errors.GraphError) as error:
        reasons = [error, error.__cause__]
        if any(isinstance(each, ImportError | NameError) for each in reasons):
            raise  # the entry is mistyped, which says nothing of the kit
        print(" ".join(str(error).split())[:160])
        return FAILED
    return 0


@functools.cache
def run(kind: str, expression: str, seed: int, fault: Planted | None) -> tuple[int, str]:
    """The exit status and the last line of a child process, on a copy that has the fault."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(PACKAGE, Path(folder, "graphdsl")))
        if fault:
            text = (copy / fault.file).read_text()
            if text.count(fault.old) != 1:
                return 1, f"its old text is in {fault.file} {text.count(fault.old)} times"
            needs_imports = fault.file.startswith(("array/", "nn/"))
            text = text.replace(fault.old, fault.new) + IMPORTS * needs_imports
            (copy / fault.file).write_text(text)
        command = [sys.executable, __file__, "--seed", str(seed), "--child", kind, expression]
        env = os.environ | {"PYTHONPATH": folder, "JAX_PLATFORMS": "cpu"}
        try:
            done = subprocess.run(
                command, cwd=folder, env=env, capture_output=True, text=True,
                timeout=MOST_SECONDS, check=False,
            )  # fmt: skip
        except subprocess.TimeoutExpired:
            return 1, f"it ran for more than {MOST_SECONDS} seconds"
    said = done.stdout if done.returncode == FAILED else done.stderr
    return done.returncode, "".join(said.splitlines()[-1:])


def verdict(kind: str, fault: Planted, seed: int, control: bool) -> tuple[str, str]:
    """Whether the fault's check or witness tells the faulty package from the sound one."""
    expression = getattr(fault, kind)
    status, said = run(kind, expression, seed, None) if control else (0, "")
    if status:
        return "BROKEN", f"the {kind} fails without the fault: {said}"
    status, said = run(kind, expression, seed, fault)
    return {0: ("MISSED", ""), FAILED: ("found", said)}.get(status, ("BROKEN", said))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="plant only faults whose names contain these")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--witnesses", action="store_true", help="show that the faults are real, without the kit"
    )
    parser.add_argument(
        "--no-control",
        action="store_true",
        help="do not run each check without its fault, which is most of the time",
    )
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return child(*args.child, args.seed)
    kind = "witness" if args.witnesses else "check"
    chosen = [
        fault
        for fault in FAULTS
        if getattr(fault, kind) and any(name in fault.name for name in args.names or [""])
    ]
    if not chosen:
        parser.error("no fault has such a name")
    found = 0
    for fault in chosen:
        word, detail = verdict(kind, fault, args.seed, not args.no_control)
        found += word == "found"
        print(f"{word:7}{fault.name:44}{detail}", flush=True)
    print(f"{found} of {len(chosen)} faults found{', with no control' * args.no_control}")
    return int(found < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
