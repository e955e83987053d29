"""The gRPC service `tensorflow.EventListener`, and its reply, which tensorboard lacks."""

from graphdsl import extras
from graphdsl.formats.protobuf import Messages

with extras.importing("tf", "a grpc:// URL"):
    import grpc

__all__ = ["grpc"]

NAME, METHOD = "tensorflow.EventListener", "SendEvents"
CHUNK_BYTES = 4000 * 1024
ANY_LENGTH = ("grpc.max_receive_message_length", -1)
"""Lifts gRPC's limit of 4 MB. A reply and the start of a run cannot be sent in chunks."""
GATES_KEY = "graphdsl_gates"
"""Each run's metadata lists its gates, for a server that has started since the graph was sent."""
CLOSED, OPEN, BREAKPOINT = 1, 2, 3

Reply = Messages(
    Reply="Change[] changes 1",
    Change="int32 state 1, string node_name 2, int32 output_slot 3, string debug_op 4",
)["Reply"]
