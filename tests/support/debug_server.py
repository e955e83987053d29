"""A debug server that records what arrives, for the tests of gRPC."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from graphdsl.debug.tfdbg import service
from graphdsl.formats import protos


@contextlib.contextmanager
def serving(handler, port=0):
    method = grpc.stream_stream_rpc_method_handler(handler)
    generic = grpc.method_handlers_generic_handler(service.NAME, {service.METHOD: method})
    server = grpc.server(ThreadPoolExecutor(4), [generic])
    port = server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


class Recorder:
    def __init__(self):
        self.graphs, self.runs, self.values, self.changes = [], [], [], []
        self.breakpoints, self.reached, self.resume = set(), threading.Event(), threading.Event()

    def set(self, node, state, debug_op="DebugIdentity"):
        self.changes.append({"state": state, "node_name": node, "debug_op": debug_op})
        if state == service.BREAKPOINT:
            self.breakpoints.add(node)

    def taken(self):
        values, self.values = self.values, []
        return [(value.node_name, protos.array_of(value.tensor).tolist()) for value in values]

    def __call__(self, requests, context):
        for event in map(protos.Event.FromString, requests):
            if event.summary.value:
                self.values.append(event.summary.value[0])
                if self.values[-1].tag not in self.breakpoints:
                    continue
                self.reached.set()
                self.resume.wait(30)
            elif event.graph_def:
                self.graphs.append(protos.GraphDef.FromString(event.graph_def.split(b"|", 3)[3]))
            else:
                self.runs.append(json.loads(event.log_message.message))
            changes, self.changes = self.changes, []
            yield service.Reply(changes=changes).SerializeToString()
