"""From a posterior and some inputs to a distilled predictor, with its fidelity and its tuning."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from keras_ctk._base import seeds
from keras_ctk._base.types import Array, JitCompile
from keras_ctk._curvature.ggn import Settings
from keras_ctk._data.batch import Batch, absent, rebatch
from keras_ctk._data.examples import Examples
from keras_ctk._data.fingerprint import hashes
from keras_ctk._data.monitor import Monitor
from keras_ctk._data.seen import Seen, example_hashes
from keras_ctk._distillation import fidelity
from keras_ctk._distillation.head import Head, fit_head
from keras_ctk._distillation.predictor import Distillation, DistilledPredictor
from keras_ctk._distillation.sampling import sample_inputs, sample_rows
from keras_ctk._labelling import Labeller
from keras_ctk._likelihoods.base import Calibration
from keras_ctk._posterior.fitted import Posterior
from keras_ctk._posterior.report import PER_OUTPUT, report_of
from keras_ctk._posterior.tuning.calibration import REJECTING, HeadTuner, ScalePrior
from keras_ctk._posterior.tuning.recording import record
from keras_ctk._prediction.ensemble import Ensemble


def distil(
    posterior: Posterior,
    batches: Iterable[Batch],
    validation: Examples | None,
    settings: Settings,
    jit_compile: JitCompile,
    tunes_spread: bool,
    monitor: Monitor,
) -> Distillation:
    teacher, rng = posterior.predictor, seeds.generator(settings.seed, "distillation")
    signature, flow = teacher.signature, teacher.signature.structure.flow
    if validation is not None and absent(validation.probe.y):
        raise ValueError("`validation_data` has no labels. Pass `(x_val, y_val)`, or leave it out.")
    inputs = sample_inputs(batches, validation, teacher, rng)
    labeller, size = Labeller(signature, teacher.likelihoods), settings.batch_size
    labelled = map(labeller, rebatch(validation or (), size))
    tuned_on = posterior.with_validation(Seen.of(map(example_hashes, labelled)))
    rows = sample_rows(*inputs, teacher, settings.batch_size, rng, monitor)
    heads, likelihoods, outputs = [], [], signature.output_size(signature.probe)
    for likelihood, (training, _) in zip(teacher.likelihoods, rows, strict=True):
        is_noisy = bool(teacher.covariance.num_samples)
        head = fit_head(training, likelihood, teacher.mean is not None, is_noisy, rng)
        width = head.correlation_root.shape[1]
        likelihoods.append(likelihood.for_one_pass(outputs, flow.multiplications, width))
        heads.append(head)
    measured = fidelity.measure(
        [_compared(h, r.held_out) for h, r in zip(heads, rows, strict=True)]
    )
    predictor = DistilledPredictor(
        signature,
        teacher.linear.traces,
        likelihoods,
        heads,
        teacher.calibrations,
        teacher.noises,
        teacher.widening,
        teacher.memory_budget,
        jit_compile,
        teacher.linear.replicas,
    )
    # The posterior's own uncertainty scores are not the head's, but the features are the same.
    known = posterior.with_aggregate_familiarity().familiarity
    known = known and known.by_features_alone()
    if validation is not None:
        recorded = record(predictor, validation, settings, monitor)
        monitor.begin_phase("Tuning", 50 * len(heads))
        calibrations = [
            _tuned(
                HeadTuner(likelihoods[n], settings, monitor),
                each,
                start,
                tunes_spread,
                np.isnan(settings.noise[n]),
            )
            for n, (each, start) in enumerate(zip(recorded.rows, teacher.calibrations, strict=True))
        ]
        known, predictor = (
            recorded.familiarity or known,
            replace(predictor, calibrations=calibrations),
        )
    fields = {k: v for k, v in vars(posterior.report).items() if k not in PER_OUTPUT}
    fields |= dict.fromkeys(["num_conformal", "stored_inputs", "stored_features"], 0)
    fields |= {"method": "distilled", "tuned": validation is not None or posterior.report.tuned}
    report, kept = report_of(predictor, **fields), (posterior.seen, known, posterior.columns)
    found = Distillation(Ensemble(predictor), report, *kept, tuned_on=tuned_on, fidelity=measured)
    found = replace(found, unlabelled=Seen.of(hashes(batch.x) for batch in inputs[0] if batch.size))
    return found.following(posterior)


def _compared(head: Head, held_out: Batch) -> tuple[Array, Array, Array, Array]:
    """Returns the columns that `fidelity.measure` takes."""
    (f, is_far), targets = held_out.extra, held_out.y
    mean, root = (np.asarray(each)[:, 0] for each in head(held_out.x, f))
    errors = np.sum((mean - f[:, 0] - targets.shift) ** 2, 1) * bool(head.shift)
    return is_far, targets.variance.sum(1), np.sum(root**2, (1, 2)), errors


def _tuned(
    tuner: HeadTuner, rows: Batch, start: Calibration, tunes_spread: bool, tunes_noise: bool
) -> Calibration:
    """A classifier's prior is centred on the posterior's scales.

    A regression keeps them unless the labels reject them. Its spread is never lowered, because
    labels near the data say nothing about the width that is needed away from it.
    """
    wanted = {"noise": tunes_noise, "spread": tunes_spread, "temperature": True}
    tunable = tuner.likelihood.tuned_parameters(width := rows.y.shape[-1])
    names = [name for name in tunable if wanted.get(name)]
    if tuner.makes_no_error(rows, start):
        return start
    if tuner.likelihood.classifies:
        fit = tuner.best(rows, start, names, ScalePrior(start, 0.0, tunes_spread))
        return tuner.with_bias(rows, fit, names).calibration
    fit, unit = tuner.best(rows, start, []), rows.weight.mean()
    for free in ([name for name in names if name == "noise"], names):
        trial = tuner.best(rows, fit.calibration, free)
        if np.min(trial.calibration.spread / fit.calibration.spread) < 1:
            continue
        margin = REJECTING * unit * sum(width if tunable[name] else 1 for name in free)
        if np.min(trial.calibration.noise / fit.calibration.noise) < 1:
            margin += 2 * tuner.standard_error(rows, trial.calibration)
        fit = trial if fit.loss - trial.loss > margin else fit
    return fit.calibration
