import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["MPLBACKEND"] = "agg"
# The tests run in two processes, whose threads would only wait on each other.
for name in ("TF_NUM_INTRAOP_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(name, "1")

# Compiling takes far longer than running the small models here.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)

import problems
import pytest
import tensorflow as tf
from hypothesis import settings

# For the tests of `MirroredStrategy`. It must be said before TensorFlow has started.
[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
tf.random.set_seed(0)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    problems.reseed()


def pytest_collection_finish():
    """Spare the garbage collector a million imported objects, and tracing's many pauses."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_itemcollected(item):
    """A test that is marked `ci_cases(*ids)` has all its other cases marked `exhaustive`."""
    chosen = item.get_closest_marker("ci_cases")
    if chosen and item.callspec.id not in chosen.args:
        item.add_marker("exhaustive")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Refuses an id in `ci_cases` that names no case, since the test would leave CI in silence."""
    if not any("::" in argument for argument in config.args):
        marked = [item for item in items if item.get_closest_marker("ci_cases")]
        found = {(item.originalname, item.callspec.id) for item in marked}
        for item in marked:
            for case in item.get_closest_marker("ci_cases").args:
                assert (item.originalname, case) in found, f"{item.originalname} has no {case!r}."
