import os
import shutil

from fuzz import quick

# Read when JAX starts. The virtual devices are for the pool's tests. Set XLA_FLAGS, even to "", to compile as users do.
os.environ.setdefault("XLA_FLAGS", " ".join(quick.FLAGS))
os.environ["XLA_FLAGS"] += " --xla_force_host_platform_device_count=4"
os.environ["PULSEJAX_CACHE"] = "off"
# GPUs round float32 matrix products by default, and differently for different shapes.
if shutil.which("nvidia-smi"):
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"

import hypothesis
import jax
import pytest

from pulsejax._runtime.engines import Engines

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def forget_programs():
    yield
    jax.clear_caches()


@pytest.fixture(params=["native", "xla"])
def each_engine(request, monkeypatch):
    """Makes "auto" mean this engine, for the models that it can run."""
    choose = Engines.choose

    def preferring(self, name, streams=1, mesh=None):
        is_free = name == "auto" and mesh is None and request.param in self.usable()
        return choose(self, request.param if is_free else name, streams, mesh)

    monkeypatch.setattr(Engines, "choose", preferring)
