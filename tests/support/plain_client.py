"""Runs a module's text on JAX's own client, with none of a session's compile options."""

import jax
import numpy as np
from jax.extend import backend


def on_plain_client(text, *arrays):
    client = backend.get_backend()
    with jax.enable_x64(True):
        program = client.compile_and_load(text, client.devices()[:1])
        return list(map(np.asarray, program.execute(list(map(jax.device_put, arrays)))))
