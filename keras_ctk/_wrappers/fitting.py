"""A wrapper's `plan`, `fit`, `update` and `distill`.

Their examples continue that of `ConnectivityLaplace`.
"""

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, cast

import keras

from keras_ctk._base.devices import full_float32
from keras_ctk._base.types import Verbose
from keras_ctk._bounds.held_out import check_boundable
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._data.columns import check_columns, columns_of
from keras_ctk._data.examples import Examples, open_examples
from keras_ctk._data.holdout import open_validation, training_and_validation
from keras_ctk._data.monitor import Monitor
from keras_ctk._data.pipelines import Expected
from keras_ctk._data.seen import Seen
from keras_ctk._distillation.fitting import distil
from keras_ctk._jacobian.linearisation import Space
from keras_ctk._labelling import Labeller, require_labels
from keras_ctk._network.model_structure import expected_shards
from keras_ctk._posterior import diagnostics
from keras_ctk._posterior.covariance import Groups
from keras_ctk._posterior.fitted import Fitted, Posterior
from keras_ctk._posterior.fitting import fit_posterior, with_kl
from keras_ctk._posterior.plan import Plan, check_predictable, plan_fit
from keras_ctk._posterior.prior import from_weight_decay
from keras_ctk._posterior.resuming import backup_of
from keras_ctk._posterior.updating import update_posterior
from keras_ctk._saving import stored_posterior
from keras_ctk._wrappers.distilled import Distilled
from keras_ctk._wrappers.inputs import Inputs
from keras_ctk._wrappers.progress import Bars, Progress
from keras_ctk._wrappers.storing import StoredWrapper


class Wrapper(StoredWrapper):
    """What `ConnectivityLaplace` and `LinearizedLaplace` share."""

    _space: ClassVar[Space]

    def _fitted(self) -> Posterior:
        return cast(Posterior, super()._fitted())

    def _to_arrays(self, fitted: Fitted) -> tuple[dict[str, Any], Groups]:
        return stored_posterior.to_arrays(cast(Posterior, fitted))

    def _from_arrays(self, facts: dict[str, Any], groups: Groups) -> Fitted:
        return stored_posterior.from_arrays(
            facts, groups, self.model, self._setup.options, self._space
        )

    @full_float32()
    def fit(
        self,
        x: Any = None,
        y: Any = None,
        *,
        batch_size: int | None = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        validation_data: Any = None,
        validation_split: float = 0.0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        verbose: Verbose = "auto",
        backup_dir: str | os.PathLike[str] | None = None,
        shuffle: bool = False,
        epochs: None = None,
    ) -> keras.callbacks.History:
        """Computes the posterior around the model's present weights.

        If it fails or is interrupted, the previous posterior stays as it was.

        Args:
            x: The data that the model was trained on, in any form that `keras.Model.fit` takes.
            y: Its labels, unless `x` holds them.
            batch_size: The most examples to compute on at once.
            sample_weight: How many times each example, or each position in it, counts.
            class_weight: A dict of such a weight for each class. Pass it if the model was trained
                with it.
            validation_data: Data that the model was not trained on. It tunes the scales that are
                `"auto"` and a classifier's temperature and class bias, and enables `familiarity`.
            validation_split: The fraction at the end of the arrays to use as `validation_data`.
                Pass the one that the model was trained with, which holds out the same examples.
            steps_per_epoch: How many batches to read once and keep. Data that is endless, randomly
                augmented or readable only once needs it.
            validation_steps: How many batches of `validation_data` to read once and keep.
            callbacks: Keras callbacks. They see each step of the solver as an epoch.
            verbose: 0 to print nothing.
            backup_dir: A folder in which the state is kept after each pass over the data. If the
                fit is killed, the same call resumes from there. The backup is deleted at the end.
            shuffle: It is ignored, since the posterior does not depend on the examples' order.
            epochs: It is refused, since there is nothing to train.

        Returns:
            A `keras.callbacks.History` with the solver's `"residual"` after each step.

        Raises:
            ValueError: If the data or the labels do not suit the model, the data changes between
                passes, the model's derivative fails its self-checks, or `backup_dir` holds the
                backup of a fit with other weights, data or options.
            MemoryError: If the method would not fit in `memory_budget`.

        Example:
            >>> bayes = ctk.ConnectivityLaplace(model)
            >>> history = bayes.fit(x, y, validation_data=(x_val, y_val), verbose=0)
            >>> round(bayes.report.noise_scale, 1)
            0.5
        """
        if epochs is not None:
            raise ValueError(
                "`fit` computes a posterior around weights that are already trained, so it takes "
                "no `epochs`. Train with the model's own `fit` first. `rtol` and `max_iterations` "
                "control the solver."
            )
        progress = Progress(self, callbacks, verbose)
        with self._state.changing():
            data, steps = (x, y, sample_weight), (steps_per_epoch, validation_steps)
            examples, validation = training_and_validation(
                data, validation_data, validation_split, self._expected_inputs(), batch_size, *steps
            )
            require_labels(examples.probe)
            check_columns(validation_data, columns := columns_of(x))
            curvature = self._curvature(examples, batch_size, progress)
            fitted = self._posterior(curvature, class_weight, validation, progress, backup_dir)
            progress.end()
            self._state.fitted = replace(fitted, columns=columns).following(self._state.fitted)
        return progress.history

    def _expected_inputs(self) -> Expected:
        return expected_shards(self, self._setup.model)

    def _curvature(
        self, examples: Examples, batch_size: int | None, monitor: Monitor, check: bool = True
    ) -> Curvature:
        """Returns the curvature before any pass. Without `check`, the self-checks are left out."""
        model, options, earlier = self._setup.model, self._setup.options, self._state.fitted
        # A loss of the user's own is not saved, so a loaded wrapper keeps the likelihood it gave.
        lost = self._setup.is_loaded and vars(model).get("loss") is None
        known = earlier.ensemble.likelihoods if earlier and lost else ()
        linear, likelihoods = options.linearise(
            model, examples, self._space, wrapper=self, monitor=monitor, check=check, known=known
        )
        labeller = Labeller(linear.signature, likelihoods)
        settings = options.settings(linear, likelihoods, batch_size)
        return Curvature(linear, labeller, examples, settings, monitor)

    def _posterior(
        self,
        curvature: Curvature,
        class_weight: Any,
        validation: Examples | None,
        progress: Progress,
        backup_dir: str | os.PathLike[str] | None,
    ) -> Posterior:
        options, labeller = (
            self._setup.options,
            replace(curvature.labeller, class_weight=class_weight),
        )
        # This also refuses bad validation labels now, and not after the solve.
        tuned_on = curvature.seen(validation) if validation else Seen()
        whole = replace(curvature, labeller=labeller)
        method, curvature = options.method_for(whole, validation, self._needs.kl)
        check_predictable(curvature, method)
        seen = whole.seen()
        prior = options.prior(will_be_tuned=validation is not None, is_for_bound=self._needs.kl)
        if backup_dir is not None:
            backup = backup_of(backup_dir, whole, options, prior, method)
            curvature = replace(curvature, backup=backup)
        curvature = curvature.with_features().with_totals()
        if self._needs.kl:
            check_boundable(curvature)
        if options.prior_scale == "weight_decay":
            curvature, prior = from_weight_decay(curvature, prior)
        sample = f"{curvature.examples.count:,} of " * (curvature.scale > 1)
        progress.begin(
            f"Fitting the posterior over {curvature.linear.size:,} weights to "
            f"{sample}{whole.examples.count:,} examples: method {method}, likelihood "
            + ", ".join(each.name for each in curvature.likelihoods)
        )
        fitted, scales = fit_posterior(curvature, prior, method, options.shift_mean, validation)
        fitted = replace(fitted, seen=seen, tuned_on=tuned_on)
        if validation is None:
            diagnostics.warn_about_noise(curvature, scales)
            diagnostics.warn_if_underconfident(curvature, prior, fitted.predictor)
        fitted = with_kl(curvature, prior, fitted, scales.noise) if self._needs.kl else fitted
        curvature.backup.delete()
        return fitted

    @full_float32()
    def plan(
        self,
        x: Any = None,
        y: Any = None,
        *,
        batch_size: int | None = None,
        sample_weight: Any = None,
        validation_data: Any = None,
        validation_split: float = 0.0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        **others: Any,
    ) -> Plan:
        """Returns what `fit` will do with these arguments, and what it will cost.

        It reads the data once and times a few batches. It changes nothing, but it uses up a
        generator as `fit` would.

        Args:
            x: As for `fit`.
            y: As for `fit`.
            batch_size: As for `fit`.
            sample_weight: As for `fit`.
            validation_data: As for `fit`.
            validation_split: As for `fit`.
            steps_per_epoch: As for `fit`.
            validation_steps: As for `fit`.
            **others: The other arguments of `fit`. Only `class_weight` bears on the plan.

        Returns:
            A `Plan`, which prints as a table of the time and memory that each method needs.

        Raises:
            TypeError: If `fit` does not take one of the arguments.
            ValueError: If the data does not suit the model.

        Example:
            >>> ctk.ConnectivityLaplace(model).plan(x, y).method
            'exact'
        """
        inspect.signature(self.fit).bind(x, y, **others)
        data, steps = (x, y, sample_weight), (steps_per_epoch, validation_steps)
        examples, validation = training_and_validation(
            data, validation_data, validation_split, self._expected_inputs(), batch_size, *steps
        )
        curvature = self._curvature(examples, batch_size, Monitor(), check=False)
        labeller = replace(curvature.labeller, class_weight=others.get("class_weight"))
        curvature = replace(curvature, labeller=labeller)
        return plan_fit(curvature, self._setup.options, validation, self._needs.kl)

    @full_float32()
    def update(
        self,
        x: Any,
        y: Any = None,
        *,
        batch_size: int | None = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        validation_data: Any = None,
        steps: int | None = None,
        validation_steps: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        verbose: Verbose = "auto",
    ) -> keras.callbacks.History:
        """Takes in new data, with the present posterior as its prior and without the old data.

        The mean moves towards the new labels, whatever `shift_mean` was. The weights that the
        network is linearised at stay. If it fails, the previous posterior stays as it was.

        Args:
            x: The new data, in any form that `fit` takes.
            y: Its labels, unless `x` holds them.
            batch_size: The most examples to compute on at once.
            sample_weight: How many times each example, or each position in it, counts.
            class_weight: A dict of such a weight for each class.
            validation_data: Held-out data like the new data. It tunes the noise, the spread and the
                temperature again, and renews `familiarity`. Without it those scales stay, and
                `familiarity` goes on with the network's features alone.
            steps: How many batches to read once and keep, as `steps_per_epoch` does for `fit`.
            validation_steps: How many batches of `validation_data` to read once and keep.
            callbacks: Keras callbacks. They see each step of the solver as an epoch.
            verbose: 0 to print nothing.

        Returns:
            A `keras.callbacks.History` with the solver's `"residual"` after each step.

        Raises:
            RuntimeError: If the wrapper is not fitted, or its model has changed since `fit`.
            ValueError: If the method is `"rto"` or the likelihood is `"student_t"`, which cannot
                be updated, if the data does not suit the model, or if the examples are recognised
                as ones that the posterior has. After loading, a few hundred can go unnoticed.

        Example:
            >>> before = bayes.uncertainty(x_test).epistemic
            >>> history = bayes.update(x_cal, y_cal, verbose=0)
            >>> bool(np.all(bayes.uncertainty(x_test).epistemic < before))
            True
        """
        progress, options = Progress(self, callbacks, verbose), self._setup.options
        with self._state.changing():
            earlier = self._fitted()
            signature, likelihoods = earlier.ensemble.signature, earlier.ensemble.likelihoods
            signature.check_unchanged()
            for data in (x, validation_data):
                check_columns(data, earlier.columns)
            expected = self._expected_inputs()
            examples = open_examples((x, y, sample_weight), expected, steps, batch_size)
            validation = open_validation(validation_data, expected, validation_steps, batch_size)
            require_labels(examples.probe)
            linear = earlier.predictor.linear.checked_on(examples.probe.x)
            labeller = Labeller(signature, likelihoods, class_weight)
            settings = options.settings(linear, likelihoods, batch_size)
            curvature = Curvature(linear, labeller, examples, settings, progress)
            progress.begin(f"Updating the posterior with {examples.count:,} examples")
            fitted = update_posterior(
                earlier, curvature, options.prior(), self._needs.kl, validation
            )
            progress.end()
            self._state.fitted = fitted.following(earlier)
        return progress.history

    @full_float32()
    def distill(
        self,
        x: Any,
        *,
        validation_data: Any = None,
        batch_size: int | None = None,
        steps: int | None = None,
        validation_steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> Distilled:
        """Returns a model that gives this posterior's uncertainty in one forward pass.

        It fits a small head on the network's own features to the posterior's variance. For that it
        reads `x` once, keeps a random sample of a few thousand inputs, and adds altered copies of
        them. This wrapper stays as it was.

        Args:
            x: Inputs like those to come, such as the training inputs, in any form that `fit` takes.
                Labels in a dataset are ignored. Leave out the inputs that `conformalize` will get.
            validation_data: Held-out inputs and labels, such as those of `fit`. They tune the
                temperature, the spread and the noise again, and renew `familiarity`. Without them
                those scales stay, and `familiarity` goes on with the network's features alone.
            batch_size: The most examples to compute on at once.
            steps: How many batches to read. Data that never ends needs it.
            validation_steps: How many batches of `validation_data` to read once and keep.
            verbose: 0 for no progress bar. By default one appears after two seconds.

        Returns:
            A `Distilled`. Its `fidelity` says how closely it follows the posterior.

        Raises:
            RuntimeError: If the wrapper is not fitted, or its model has changed since `fit`.
            ValueError: If there are fewer than 20 inputs, the model cannot take them, or
                `validation_data` is in the posterior.

        Example:
            >>> fast = bayes.distill(x, validation_data=(x_val, y_val), verbose=0)
            >>> fast(x_test).stddev().shape
            TensorShape([200, 1])
        """
        fitted, options, bars = self._fitted(), self._setup.options, Bars(verbose)
        batches = Inputs(fitted, x, batch_size, steps, workers=self._workers()).batches()
        check_columns(validation_data, fitted.columns)
        validation = open_validation(
            validation_data, self._expected_inputs(), validation_steps, batch_size
        )
        settings = options.settings(
            fitted.predictor.linear, fitted.ensemble.likelihoods, batch_size
        )
        tunes_spread = options.prior().rule == "tuned"
        state = distil(
            fitted, batches, validation, settings, options.jit_compile, tunes_spread, bars
        )
        bars.end_phase()
        kept = ("likelihood", "memory_budget", "seed", "jit_compile")
        distilled = Distilled._around(
            self.model, None, **{name: getattr(options, name) for name in kept}
        )
        distilled._state.fitted = state
        return distilled
