"""The names of the files in a dump."""

import hashlib
import re

VERSION_KEY, VERSION = "graphdsl_version", 1
"""The format's version, stored in each run's metadata. TensorFlow's dumps have none."""

METADATA = "_tfdbg_core_metadata_sessionrun"
DEVICE = "_tfdbg_device_"
GRAPH = "_tfdbg_graph_hash"
TENSOR = re.compile(r"(.+)_([0-9]{1,9})_([A-Za-z0-9]+)_([0-9]{1,20})(?:-([0-9]{1,9}))?")
"""The last part of a node's name, the slot, the debug op, the time, and a count among equals."""

ESCAPE = "%"
_LONGEST_PART = 180  # which leaves room for the rest in a file name of 255 bytes


def device_folder(device: str) -> str:
    return DEVICE + device.replace("/", ",").replace(":", "_")


def escaped(node: str) -> str:
    """A node's name as a path that stays in its folder. No valid name contains `ESCAPE`."""
    return "/".join(map(_escaped_part, node.split("/")))


def _escaped_part(part: str) -> str:
    if len(part) > _LONGEST_PART:
        digest = hashlib.sha256(part.encode()).hexdigest()[:16]
        return f"{ESCAPE}{part[: _LONGEST_PART - 18]}-{digest}"
    return ESCAPE + part if not part.strip(".") or part.startswith("_tfdbg_") else part
