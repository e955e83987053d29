import os

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import graphdsl as gd

# Set before JAX starts, so that `with_device` and meshes have devices to go to.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_PLATFORMS", "cpu")

patient = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.register_profile("quick", patient, max_examples=10, derandomize=True)
settings.register_profile("long", patient, max_examples=100, derandomize=False, print_blob=True)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
if settings().derandomize:
    # Hypothesis also draws the literals of whichever of our modules are loaded. That would make
    # a test's examples depend on the tests that ran before it.
    providers._get_local_constants = lambda: providers._local_constants


@pytest.fixture(params=["jax", "numpy"])
def backend(request):
    return request.param


@pytest.fixture
def graph():
    with gd.Graph() as entered:
        yield entered


@pytest.fixture
def modules(monkeypatch):
    """Every module that is handed to XLA."""
    from graphdsl.runtime.xla import backend as jax_backend  # not before JAX is set up

    seen, lower = [], jax_backend.lower
    monkeypatch.setattr(jax_backend, "lower", lambda *args: seen.append(lower(*args)) or seen[-1])
    return seen
