"""What can still be said of a faulty op's results, so that building and checking can go on."""

from collections.abc import Callable

from graphdsl.ir import dtypes
from graphdsl.ir.inference import infer
from graphdsl.ir.nodes import Output
from graphdsl.ir.shapes import TensorType
from graphdsl.ir.signature import Signature


def _relaxed(signature: Signature, relax: Callable[[TensorType], TensorType]) -> Signature | None:
    attempt = infer(signature.spec, tuple(map(relax, signature.operands)))
    return None if attempt.fault else attempt


def certain_results(signature: Signature) -> Signature:
    """The result types that hold however the fault is mended. The rest is marked as unknown."""
    if kept := _relaxed(signature, lambda type_: TensorType(dtypes.UNKNOWN, type_.shape)):
        types = [TensorType(dtypes.UNKNOWN, type_.shape) for type_ in kept.results]
    elif kept := _relaxed(signature, lambda type_: TensorType(type_.dtype, None)):
        types = [TensorType(type_.dtype, None) for type_ in kept.results]
    else:
        kept = _relaxed(signature, lambda _: TensorType(dtypes.UNKNOWN, None))
        declared = [f for f in signature.spec.op_class.schema.outputs if f.annotation is Output]
        types = [TensorType(dtypes.UNKNOWN, None)] * len(kept.results if kept else declared)
    return Signature(signature.spec, signature.operands, tuple(types), unnamed=True)


def best_guess(signature: Signature) -> Signature:
    """Likely result types, for code that goes on to read `x.dtype` and `x.shape[0]`.

    Validation does not trust these: it works from `certain_results`.
    """

    def free_sizes(type_: TensorType) -> TensorType:
        return TensorType(type_.dtype, [None] * len(type_.shape)) if type_.shape.rank else type_

    guess = _relaxed(signature, free_sizes) or certain_results(signature)
    kinds = [type_.dtype for type_ in signature.operands]
    likely = next((dtype for dtype in kinds if dtype in dtypes.FLOAT), [*kinds, dtypes.float32][0])
    types = (
        TensorType(likely if type_.dtype is dtypes.UNKNOWN else type_.dtype, type_.shape)
        for type_ in guess.results
    )
    return Signature(signature.spec, signature.operands, tuple(types), unnamed=True)
