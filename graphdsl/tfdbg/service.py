"""The gRPC service `tensorflow.EventListener`, and its reply, which tensorboard lacks."""

from typing import Any

from graphdsl import extras

with extras.importing("tf", "a grpc:// URL"):
    import grpc
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

__all__ = ["grpc"]

NAME, METHOD = "tensorflow.EventListener", "SendEvents"
CHUNK_BYTES = 4000 * 1024
GATES_KEY = "graphdsl_gates"
"""Each run's metadata lists its gates, for a server that has started since the graph was sent."""
CLOSED, OPEN, BREAKPOINT = 1, 2, 3

_DECLARATION = """
name: "reply.proto" syntax: "proto3"
message_type {
  name: "Change"
  field { name: "state" number: 1 type: TYPE_INT32 }
  field { name: "node_name" number: 2 type: TYPE_STRING }
  field { name: "output_slot" number: 3 type: TYPE_INT32 }
  field { name: "debug_op" number: 4 type: TYPE_STRING }
}
message_type {
  name: "Reply"
  field { name: "changes" number: 1 label: LABEL_REPEATED type_name: "Change" }
}
"""

_pool: Any = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(_DECLARATION, descriptor_pb2.FileDescriptorProto()))
Reply: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Reply"))
