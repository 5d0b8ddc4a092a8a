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


# `make test` runs these tests on these cases alone, and `make test-all` on every one.
USUAL_CASES = {
    "test_a_label_of_weight_zero_may_be_anything_at_every_entry_point": ["nan"],
    "test_an_interval_is_the_posteriors_at_the_conformal_width": ["exact", "kronecker"],
    "test_binary_labels": ["<lambda>1"],
    "test_classifiers_plain_and_wrapped": ["classifier-3"],
    "test_differentiable_in_x": ["{'method': 'rto'}-classifier", "{}-regression"],
    "test_each_column_gets_its_own_noise": ["exact"],
    "test_each_position_has_its_own_features_whose_scale_does_not_matter": [
        "time distributed",
        "reshaped",
    ],
    "test_every_method_agrees_with_the_exact_one": ["negative_binomial", "student_t"],
    "test_factors_and_samples_match_the_oracle": [
        "categorical-ConnectivityLaplace",
        "gaussian-LinearizedLaplace",
    ],
    "test_familiarity_and_selection": ["frozen_backbone", "outputs_as_dict"],
    "test_fit_predict_and_evaluate_inside_the_scope": ["exact", "kronecker"],
    "test_it_has_the_last_word_beside_other_callbacks": ["0"],
    "test_kronecker_posterior": [
        "two_inputs",
        "shared_and_tied",
        "masked_attention",
        "multi_label",
    ],
    "test_mean_shift_is_the_mode": [
        "rto-categorical",
        "low_rank-bernoulli",
        "exact-gaussian",
        "exact-one_hot",
    ],
    "test_neither_tuning_nor_rescaling_changes_it": ["kronecker"],
    "test_never_worse_than_the_defaults_or_temperature_scaling": [
        "classifier-{'method': 'rto'}",
        "binary-{'method': 'exact'}",
    ],
    "test_predictions_variances_and_densities": ["classifier"],
    "test_rto_matches_a_dense_solve": ["sequential_regression", "convolution", "masked_tokens"],
    "test_sample_covariance_converges": ["categorical-rto-True", "categorical-low_rank-True"],
    "test_the_base_rate_comes_back_after_class_weight": [
        "2-softmax-sparse_categorical_crossentropy"
    ],
    "test_the_certificate_is_that_of_the_dense_q": ["laplace", "tuned in two passes"],
    "test_the_code_in_the_docs_runs": ["README.md", "guarantees.md", "choosing.md", "saving.md"],
    "test_the_curvature_of_custom_is_the_fisher_information": ["mean and scale", "multivariate"],
    "test_training_is_bit_identical": ["arrays", "own train_step, unbuilt"],
    "test_tuned_conformalized_rescaled_saved_and_exported": ["poisson"],
    "test_tuning_keeps_the_intervals_wide_away_from_the_data": ["exact", "kronecker"],
    "test_unbiased_with_an_honest_error": [
        "subsampled-forward",
        "every example-per_example",
        "subsampled-per_example",
    ],
    "test_uniform_on_fresh_data_and_small_on_shifted_data": ["regression-exact"],
    "test_varying_noise_comes_near_the_truth": ["False-{}", "True-{}"],
}
# It leaves out the tests whose names hold any of these, which are the slowest.
SLOW = (
    "[bidirectional_gru]",
    "[lstm-two tapes",
    "test_200_calls",
    "test_200_epochs",
    "test_3000_classes",
    "test_a_grid_search_over",
    "test_a_masked_label_of_custom",
    "test_a_sketch_too_large",
    "test_against_the_oracle[softplus_stddev]",
    "test_an_exported_regression_has",
    "test_answers_stay_those_of_the_snapshot[rto]",
    "test_applications_pass_the_self_checks",
    "test_automate",
    "test_calibrate",
    "test_certify",
    "test_data_is_never_held_whole",
    "test_drift",
    "test_each_draw_is_invariant_under_rescaling[convolution]",
    "test_each_output_gets_its_own_noise[rto",
    "test_every_kind_comes_back_identical",
    "test_forecast",
    "test_labelling",
    "test_large_targets_with",
    "test_pretrained_backbone",
    "test_second_task",
    "test_the_check_prints_versions",
    "test_two_worker_processes",
    "test_watch_sharpness",
    "test_why_scale_matters",
)


def pytest_itemcollected(item):
    usual = USUAL_CASES.get(getattr(item, "originalname", None))
    slow = any(name in item.name for name in SLOW)
    if slow or (usual is not None and item.callspec.id not in usual):
        item.add_marker("exhaustive")
