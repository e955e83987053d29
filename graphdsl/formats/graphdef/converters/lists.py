"""TensorArrays and TensorLists. The flow that orders an array's ops stands for its contents."""

from collections.abc import Sequence

from graphdsl import _namespace as gd
from graphdsl.formats.graphdef.lists import TensorList
from graphdsl.formats.importer.common import size
from graphdsl.formats.importer.node import Node
from graphdsl.formats.importer.table import converter
from graphdsl.ir.nodes import Output
from graphdsl.ir.regions import Region
from graphdsl.ir.scope import Environment
from graphdsl.ir.types.sizes.dims import Size

_ItemShape = Sequence[Size | None] | None


def _item_shape(node: Node, shape: Output) -> _ItemShape:
    return [None if n == -1 else n for n in node.known_sizes(shape)] if shape.rank else None


def _rows(node: Node, items: TensorList, shape: _ItemShape = None) -> Output:
    """For reading. An item that was never written is zeros."""
    if items.rows is not None:
        return items.rows
    known = [each for each in (shape, items.item_shape) if each is not None and None not in each]
    if not known:
        node.refuse("it reads a list before anything tells the shape of its items")
    return items.rows_for([n for n in known[0] if n is not None])


def _written(
    node: Node, items: TensorList, indices: Output, values: Output, grows: bool
) -> TensorList:
    item = values.shape[len(indices.shape) :]
    rows = items.rows_for(item)
    if (held := gd.Shape(rows.shape[1:])) != item:
        if not held.is_compatible_with(item):
            node.refuse(f"a list's items must have one shape, not {held} and {gd.Shape(item)}")
        values = gd.ensure_shape(values, [*indices.shape, *rows.shape[1:]])
    if grows:
        end = size(node, gd.max(gd.pad(gd.reshape(indices, -1), (0, 1), constant_values=-1)) + 1)
        rows = gd.pad(rows, [(0, gd.max_size(end - rows.shape[0], 0)), *[(0, 0)] * len(item)])
    if indices.shape:
        return items.holding(gd.scatter(rows, indices, values, mode="strict"))
    starts = [indices, *[gd.zeros_like(indices)] * len(item)]
    return items.holding(gd.dynamic_update_slice(rows, values[None], starts, mode="strict"))


def _lies_in(inner: Environment, outer: Environment) -> bool:
    return inner is outer or (isinstance(inner, Region) and _lies_in(inner.outer, outer))


def _newest(node: Node, flow: TensorList) -> TensorList:
    """TensorFlow changes an array in place, so an op with an old flow may see later writes."""
    here = gd.current_scope().env
    if any(_lies_in(here, there) or _lies_in(there, here) for there in flow.written_in):
        hint = "use the TensorArray that the write returned"
        node.refuse("it uses a TensorArray as it was before a write that it may see", hint)
    return flow


def _array_written(node: Node, flow: TensorList, indices: Output, values: Output) -> TensorList:
    _newest(node, flow).written_in.append(gd.current_scope().env)
    return _written(node, flow, indices, values, flow.grows)


def _joined(node: Node, items: TensorList) -> Sequence[Output]:
    rows = _rows(node, items)
    length, each, *rest = rows.shape
    return gd.reshape(rows, [length * each, *rest]), gd.full([length], each, dtype=gd.int64)


@converter("TensorArrayV3", outputs=["handle", "flow"])
def array(node: Node, length: Output) -> Sequence[TensorList]:
    grows, shape = node.attr("dynamic_size", False), node.attr("element_shape", None)
    return [TensorList(node.attr("dtype"), size(node, length), None, grows, shape)] * 2


@converter("TensorArrayWriteV3", "TensorArrayScatterV3")
def array_write(
    node: Node, handle: TensorList, indices: Output, values: Output, flow: TensorList
) -> TensorList:
    return _array_written(node, flow, indices, values)


@converter("TensorArrayReadV3", "TensorArrayGatherV3")
def array_read(node: Node, handle: TensorList, indices: Output, flow: TensorList) -> Output:
    rows = _rows(node, _newest(node, flow), node.attr("element_shape", None))
    return gd.take(rows, indices, axis=0, mode="strict")


@converter("TensorArrayConcatV3", outputs=["value", "lengths"])
def array_concat(node: Node, handle: TensorList, flow: TensorList) -> Sequence[Output]:
    node.attr("element_shape_except0", None)
    return _joined(node, _newest(node, flow))


@converter("TensorArraySplitV3")
def array_split(
    node: Node, handle: TensorList, joined: Output, lengths: Output, flow: TensorList
) -> TensorList:
    sizes = node.known_sizes(lengths)
    if len(set(sizes)) != 1 or sizes[0] is None:
        node.refuse("a list's items must have one shape, so the lengths must be known to be equal")
    rows = gd.reshape(joined, [len(sizes), sizes[0], *joined.shape[1:]])
    return _array_written(node, flow, gd.arange(len(sizes)), rows)


@converter("TensorArraySizeV3", "TensorListLength")
def length_of(node: Node, *lists: TensorList) -> Output:
    items = lists[-1]
    return gd.constant((_newest(node, items) if items.grows else items).length)


@converter("TensorArrayCloseV3")
def array_close(node: Node, handle: TensorList) -> Sequence[Output]:
    return []


@converter("TensorListReserve", "EmptyTensorList")
def reserve(node: Node, shape: Output, length: Output) -> TensorList:
    reserved = size(node, length) if node.type == "TensorListReserve" else 0
    return TensorList(node.attr("element_dtype"), reserved, item_shape=_item_shape(node, shape))


@converter("TensorListFromTensor")
def from_tensor(node: Node, rows: Output, shape: Output) -> TensorList:
    return TensorList(rows.dtype, rows.shape[0], rows)


@converter("TensorListSetItem")
def set_item(node: Node, items: TensorList, index: Output, value: Output) -> TensorList:
    return _written(node, items, index, value, node.attr("resize_if_index_out_of_bounds", False))


@converter("TensorListScatterIntoExistingList")
def scatter_into(node: Node, items: TensorList, values: Output, indices: Output) -> TensorList:
    return _written(node, items, indices, values, grows=True)


@converter("TensorListPushBack")
def push_back(node: Node, items: TensorList, value: Output) -> TensorList:
    return _written(node, items, gd.constant(items.length), value, grows=True)


@converter("TensorListPopBack", outputs=["output_handle", "tensor"])
def pop_back(node: Node, items: TensorList, shape: Output) -> Sequence[TensorList | Output]:
    rows = _rows(node, items, _item_shape(node, shape))
    return items.holding(rows[:-1]), rows[-1]


@converter("TensorListGetItem", "TensorListGather")
def get_item(node: Node, items: TensorList, indices: Output, shape: Output) -> Output:
    return gd.take(_rows(node, items, _item_shape(node, shape)), indices, axis=0, mode="strict")


@converter("TensorListStack")
def stack(node: Node, items: TensorList, shape: Output) -> Output:
    rows, length = _rows(node, items, _item_shape(node, shape)), node.attr("num_elements", -1)
    return rows if length < 0 else gd.ensure_shape(rows, [length, *rows.shape[1:]])


@converter("TensorListConcatV2", outputs=["tensor", "lengths"])
def concat(node: Node, items: TensorList, shape: Output, lengths: Output) -> Sequence[Output]:
    return _joined(node, items)
