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
    "special_convolutions masked_attention strings multi_label outputs_as_list float64",
    "test_familiarity_and_selection": "frozen_backbone unet_per_pixel strings outputs_as_dict",
    "test_sample_covariance_converges": "categorical-rto-True categorical-rto-False "
    "categorical-low_rank-True",
    "test_tuned_conformalized_rescaled_saved_and_exported": "poisson student_t",
    "test_applications_pass_the_self_checks": "VGG16",
}
# It leaves out the tests whose names hold any of these, which are the slowest.
SLOW = (
    "[bidirectional_gru]",
    "[every example-forward]",
    "[subsampled-reverse]",
    "[lstm-two tapes",
    "test_200_epochs",
    "test_3000_classes",
    "test_a_sketch_too_large",
    "test_answers_stay_those_of_the_snapshot[rto]",
    "test_calibrate",
    "test_certify",
    "test_data_is_never_held_whole",
    "test_each_draw_is_invariant_under_rescaling[convolution]",
    "test_each_output_gets_its_own_noise[rto",
    "test_every_kind_comes_back_identical",
    "test_fit_predict_and_evaluate_inside_the_scope[rto]",
    "test_large_targets_with",
    "test_pretrained_backbone",
    "test_training_is_bit_identical[PyDataset]",
    "test_two_worker_processes",
    "test_why_scale_matters",
)


def pytest_itemcollected(item):
    usual = USUAL_CASES.get(getattr(item, "originalname", None))
    slow = any(name in item.name for name in SLOW)
    if slow or (usual is not None and item.callspec.id not in usual.split()):
        item.add_marker("exhaustive")
