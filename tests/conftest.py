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

import keras
import pytest
import tensorflow as tf
from hypothesis import settings

# For the tests of `MirroredStrategy`. It must be said before TensorFlow has started.
[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


# `make test` runs these tests on these cases alone, and `make test-all` on every one.
USUAL_CASES = {
    "test_rto_matches_a_dense_solve": "sequential_regression frozen_backbone convolution "
    "masked_tokens strings outputs_as_dict mixed_float16",
    "test_kronecker_posterior": "two_inputs shared_and_tied lora normalisation_and_dropout "
    "special_convolutions masked_attention lstm strings multi_label outputs_as_list float64",
    "test_familiarity_and_selection": "frozen_backbone unet_per_pixel strings outputs_as_dict",
    "test_applications_pass_the_self_checks": "ResNet50V2 VGG16",
}
# It leaves out these too, which a quicker case resembles.
SLOW = ("[bidirectional_gru]", "[every example-forward]", "[subsampled-reverse]")


def pytest_itemcollected(item):
    usual = USUAL_CASES.get(getattr(item, "originalname", None))
    slow = any(name in item.name for name in SLOW)
    if slow or (usual is not None and item.callspec.id not in usual.split()):
        item.add_marker("exhaustive")
