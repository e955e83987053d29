"""Recognises TensorFlow's other files, which are often taken for a frozen graph."""

import re
from pathlib import Path

from graphdsl.errors import LoadError
from graphdsl.formats import disk

FREEZE_GRAPH = (
    "in TensorFlow, restore the variables in a session, call "
    "tf.compat.v1.graph_util.convert_variables_to_constants(session, graph_def, outputs), "
    "and write the result with tf.io.write_graph"
)
FREEZE_FUNCTION = (
    "in TensorFlow, load it, pass a signature or another concrete function to "
    "convert_variables_to_constants_v2 of tensorflow.python.framework.convert_to_constants, "
    "and write the result's .graph with tf.io.write_graph(graph, '.', 'frozen.pb', as_text=False)"
)
_CHECKPOINT_NAME = re.compile(r"checkpoint|.*\.(index|ckpt(-\d+)?|data-\d+-of-\d+)")
_TABLE_END = (0xDB4775248B80FB57).to_bytes(8, "little")
# In binary, a GraphDef cannot start with a number in field 1, as a SavedModel does.
_SAVED_MODEL = re.compile(rb"\x08.\x12|\s*(saved_model_schema_version|meta_graphs)\b", re.DOTALL)


def explained(path: Path, content: bytes = b"") -> LoadError | None:
    """The error for a file that could not be read as a graph, if it is something that we know."""

    def error(what: str, hint: str) -> LoadError:
        return disk.unreadable(path, f"this is {what}, not a frozen graph", f"to freeze it: {hint}")

    if any(path.glob("saved_model.pb*")) or _SAVED_MODEL.match(content):
        return error("a TensorFlow SavedModel", FREEZE_FUNCTION)
    if path.suffix in (".keras", ".h5"):
        return error("a Keras model", FREEZE_FUNCTION)
    if path.suffix == ".meta" or content.lstrip().startswith(b"meta_info_def"):
        return error("the MetaGraphDef of a TensorFlow checkpoint", FREEZE_GRAPH)
    has_parts = any(each.is_file() for each in (Path(f"{path}.index"), path / "checkpoint"))
    if has_parts or _CHECKPOINT_NAME.fullmatch(path.name) or content.endswith(_TABLE_END):
        return error("a TensorFlow checkpoint, with the values of variables", FREEZE_GRAPH)
    return None
