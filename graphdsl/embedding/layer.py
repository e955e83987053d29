"""Layer, which looks up and trains embedding tables without the explicit set-up ops."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import attrs
import numpy as np

from graphdsl.array.creation import full
from graphdsl.autodiff.gradients import ancestors, differentiate, float_tensor
from graphdsl.embedding.batches import Combiner
from graphdsl.embedding.config import Config, Feature, Strategy, Table
from graphdsl.embedding.layer_ops import EmbeddingLookup, EmbeddingUpdate, StartEmbedding
from graphdsl.embedding.transfer_ops import LOADS, RETRIEVES
from graphdsl.errors import NotFoundError
from graphdsl.ir.locations import here, misuse, validation_error
from graphdsl.ir.names import suggestion
from graphdsl.ir.nodes import Operand, Operation, Output, SupportsOutput
from graphdsl.ir.operands import lift
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.traversal import nested
from graphdsl.ir.types import dtypes

_NONE = np.empty(0, np.float32)


@attrs.frozen(eq=False)
class Bags:
    """An input to `Layer.lookup` with several ids for each sample, whose rows are combined.

    Sample `i` has `ids[row_splits[i]:row_splits[i + 1]]`. Without `row_splits`, the last axis of
    `ids` holds each sample's ids. `weights` is a scalar or has the shape of `ids`, and scales each
    row. The `combiner` "sum" adds the rows, "mean" divides that by the sum of the weights, and
    "sqrtn" by the root of the sum of their squares. A sample with no ids gives zeros.
    """

    ids: Operand
    row_splits: Operand | None = None
    weights: Operand | None = None
    combiner: Combiner = "mean"


class Layer:
    """Embedding tables that are looked up by feature, and trained a few rows at a time.

    `features` maps each feature's name to its Table, and features may share a table.
    `sharding_strategy` is as for Config. A session gives the tables random values when it first
    needs them. A graph can use only one Layer.

    >>> layer = gd.embedding.Layer({"word": gd.embedding.Table("words", 3, 1, gd.embedding.SGD(1))})
    >>> with gd.Graph() as graph:
    ...     start = layer.assign("words", [[10.0], [20.0], [30.0]])
    ...     step = layer.minimize(gd.sum(layer.lookup({"word": [2, 0, 2]})["word"]))
    ...     table = layer.read("words")
    >>> gd.Session(graph, "numpy").run([start, step, table])[-1]
    array([[ 9.], [20.], [28.]], dtype=float32)
    """

    def __init__(self, features: Mapping[str, Table], sharding_strategy: Strategy = "div") -> None:
        if not isinstance(features, Mapping):
            raise misuse(f"a layer takes a dict from features' names to Tables, not {features!r}")
        listed = [Feature(name, table, [1]) for name, table in features.items()]
        tables = list(dict.fromkeys(feature.table for feature in listed))
        self.config = Config(tables, listed, sharding_strategy=sharding_strategy)
        self._bytes, self._features = bytes(self.config), list(features)

    def lookup(self, inputs: Mapping[str, Operand | Bags]) -> dict[str, Output]:
        """A dict of float32 activations, for a dict from some features' names to ids or Bags.

        Plain ids give `[*ids.shape, dimension]`, and Bags give one row for each sample. An unknown
        feature raises NotFoundError, and an id outside the vocabulary fails the run.
        """
        if not isinstance(inputs, Mapping) or not inputs:
            raise misuse(f"lookup() takes a dict from features' names to ids, not {inputs!r}")
        bags = [x if isinstance(x, Bags) else Bags(x, combiner="sum") for x in inputs.values()]
        made = EmbeddingLookup.create(
            self._started(scope_for(each.ids for each in bags)),
            [each.ids for each in bags],
            [_NONE if each.row_splits is None else each.row_splits for each in bags],
            [1.0 if each.weights is None else each.weights for each in bags],
            self._bytes,
            [_index(name, self._features, "feature") for name in inputs],
            [
                "ids" if not isinstance(x, Bags) else "last" if x.row_splits is None else "splits"
                for x in inputs.values()
            ],
            [each.combiner for each in bags],
        )
        return dict(zip(inputs, made.activations, strict=True))

    def minimize(self, loss: SupportsOutput, learning_rates: Sequence[Operand] = ()) -> Operation:
        """An operation that runs each table's optimiser on the rows that `loss` looked up.

        `learning_rates` has a float32 scalar for each Dynamic tag. The operation trains no ordinary
        variable. Raises ValidationError if `loss` depends on no lookup of this layer, on a lookup
        in an inner region, or differentiably on `read`.
        """
        scope = scope_for([loss])
        made = ancestors(float_tensor(loss, scope, "the loss"))
        inner = (
            op for op in nested(made) if op.env.depth > scope.env.depth and self._is_lookup(op)
        )
        if hidden := next(inner, None):
            reason = "the loss uses this lookup, but a gradient cannot reach it in its region"
            raise validation_error(
                reason, hidden.name, "look it up outside, or minimise in there too"
            )
        lookups = [EmbeddingLookup.wrap(op) for op in made if self._is_lookup(op)]
        with scope.unnamed:
            activations = [x for each in lookups for x in each.activations]
            reads = [op.outputs[0] for op in made if type(op.signature.op) in RETRIEVES.values()]
            found = differentiate(loss, activations + reads, keeps_rows=lambda parts: not parts)
        if any(found[len(activations) :]):
            hint = "use a lookup, or wrap it in gd.stop_gradient"
            raise validation_error(
                "the loss reads a whole table, which cannot be trained so", hint=hint
            )
        # A gradient of zeros would still move the rows of Adam and FTRL.
        slopes = {place: cast(Output, parts[0]) for place, parts in enumerate(found) if parts}
        if not slopes:
            raise validation_error("the loss is not computed from a lookup of this layer")
        features = [feature for each in lookups for feature in each.features]
        return EmbeddingUpdate.create(
            scope,
            [each.batch for each in lookups],
            list(slopes.values()),
            learning_rates,
            self._bytes,
            [features[place] for place in slopes],
            list(slopes),
        ).op

    def _is_lookup(self, operation: Operation) -> bool:
        return operation.is_a(EmbeddingLookup) and operation.attrs["config"] == self._bytes

    def read(self, table: str) -> Output:
        """The table named `table`, as a `float32[vocabulary_size, dimension]` tensor."""
        index = _index(table, self.config.names, "table")
        op_class: Any = RETRIEVES[type(self.config.tables[index].optimizer)]
        made = op_class.create(self._started(scope_for([])), 1, 0, index, config=self._bytes)
        return cast(Output, made.parameters)

    def assign(self, table: str, values: Operand) -> Operation:
        """An operation that sets the table named `table`, and resets its optimiser's state.

        `values` is `float32[vocabulary_size, dimension]`.
        """
        index, scope = _index(table, self.config.names, "table"), scope_for([values])
        own = self.config.tables[index]
        with scope.unnamed:
            shape, fills = (own.vocabulary_size, own.dimension), own.optimizer.SLOTS.values()
            slots = [
                lift(scope, values, dtypes.float32, "assign"),
                *(full(shape, fill) for fill in fills),
            ]
        load: Any = LOADS[type(own.optimizer)]
        made: Operation = load.create(
            self._started(scope), *slots, 1, 0, index, config=self._bytes
        ).op
        return made

    def _started(self, scope: Scope) -> Scope:
        if scope.env.root.traces.setdefault(Layer, self) is not self:
            raise validation_error(
                "a graph has one layer", hint="give the first all of the features"
            )
        start = StartEmbedding.create(scope.unnamed, self._bytes)
        return scope.with_control_dependencies([*scope.control_dependencies, start])


def _index(name: str, names: list[str], kind: str) -> int:
    if name not in names:
        hint = suggestion(str(name), names) or f"its {kind}s are {names[:20]}"
        raise NotFoundError(here(f"the layer has no {kind} {name!r}", hint=hint))
    return names.index(name)
