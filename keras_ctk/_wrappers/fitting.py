"""A wrapper's arguments, and its `fit` and `update`."""

import copy
import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import keras

from keras_ctk._base import arguments
from keras_ctk._base.devices import full_float32
from keras_ctk._base.types import JitCompile, Verbose
from keras_ctk._bounds.held_out import check_boundable
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._curvature.labelling import Labeller, require_labels
from keras_ctk._data.batch import rebatch
from keras_ctk._data.columns import check_columns, columns_of
from keras_ctk._data.examples import open_examples
from keras_ctk._data.holdout import training_and_validation
from keras_ctk._data.monitor import Monitor
from keras_ctk._data.seen import Seen
from keras_ctk._likelihoods.base import Likelihood
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._network.subset import Subset
from keras_ctk._network.suitability import check_model
from keras_ctk._posterior import diagnostics
from keras_ctk._posterior.fitting import fit_posterior, with_kl
from keras_ctk._posterior.options import PosteriorOptions
from keras_ctk._posterior.plan import Plan, plan_fit
from keras_ctk._posterior.prior import from_weight_decay
from keras_ctk._posterior.updating import update_posterior
from keras_ctk._wrappers.deciding import Deciding
from keras_ctk._wrappers.progress import Progress
from keras_ctk._wrappers.storing import StoredWrapper, Untracked


class Wrapper(StoredWrapper, Deciding):
    def __init__(
        self,
        model: keras.Model,
        *,
        likelihood: Any = "auto",
        prior_scale: float | str = "auto",
        noise_scale: Any = "auto",
        method: str = "auto",
        num_samples: int = 32,
        shift_mean: bool = False,
        rtol: float = 0.05,
        max_iterations: int = 100,
        rank: int = 2000,
        memory_budget: float = arguments.DEFAULT_MEMORY_BUDGET,
        subset: Subset = None,
        outputs: Literal["auto", "logits", "raw"] = "auto",
        seed: int = 0,
        jit_compile: JitCompile = "auto",
        name: str | None = None,
        **more: Any,
    ) -> None:
        given: dict[str, Any] = {"prior_mean": None} | locals() | self._own_options(more)
        names = [field.name for field in dataclasses.fields(PosteriorOptions)]
        options = PosteriorOptions(**{name: given[name] for name in names})
        check_model(model)
        super().__init__(name=name, dtype="float32", autocast=False)
        self._untracked = Untracked(model, options)
        if hasattr(model, "output_names") and not _keys_name_the_outputs(model):
            self.output_names = list(model.output_names)
        self.built = True

    def _own_options(self, more: dict[str, Any]) -> dict[str, Any]:
        """Check the arguments that only a subclass takes."""
        if more:
            raise TypeError(f"{type(self).__name__} takes no argument {next(iter(more))!r}.")
        return {}

    def _frozen(self) -> Self:
        self._fitted()
        frozen = type(self)(self._untracked.model, name=self.name)
        frozen._untracked = copy.copy(self._untracked)
        return frozen

    def _stored_likelihoods(self) -> Sequence[Likelihood]:
        """A loss of the user's own is not saved, so a loaded wrapper keeps what it said."""
        state = self._untracked
        lost = state.own and vars(state.model).get("loss") is None
        return state.fitted.predictor.likelihoods if lost and state.fitted else ()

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
        shuffle: bool = False,
        epochs: None = None,
    ) -> keras.callbacks.History:
        """Compute the posterior around the model's present weights.

        If it fails or is interrupted, the previous posterior stays as it was.

        Args:
            x: The data that the model was trained on, in any form that `keras.Model.fit` takes.
            y: Its labels.
            batch_size: The most examples to compute on at once.
            sample_weight: How many times each example, or each position in it, counts.
            class_weight: The same by class. Pass it if the model was trained with it.
            validation_data: Data that the model was not trained on, to tune the scales that are
                `"auto"`, and a classifier's temperature and class bias.
            validation_split: Or the fraction at the end of the arrays to use for that. Pass the
                one that the model was trained with, which holds out the same examples.
            validation_steps: As `steps_per_epoch`, for `validation_data`.
            steps_per_epoch: Read this many batches once and keep them. Data that is endless,
                randomly augmented or readable only once needs it.
            callbacks: Keras callbacks. They see each step of the solver as an epoch.
            verbose: 0 for silence.
            shuffle: Ignored: the posterior does not depend on the order of the examples.
            epochs: Refused: there is nothing to train.

        Returns:
            A `History` of the solver's `"residual"`.
        """
        if epochs is not None:
            raise ValueError(
                "`fit` computes a posterior around weights that are already trained, so it takes "
                "no `epochs`. Train with the model's own `fit` first. `rtol` and `max_iterations` "
                "control the solver."
            )
        model, options = self._untracked.model, self._untracked.options
        progress, kl = Progress(self, callbacks, verbose), "kl" in self._untracked.needs
        examples, validation = training_and_validation(
            (x, y, sample_weight),
            validation_data,
            validation_split,
            expected=expected_inputs(model),
            batch_size=batch_size,
            steps=steps_per_epoch,
            validation_steps=validation_steps,
        )
        require_labels(examples.probe)
        check_columns(validation_data, columns := columns_of(x))
        linear, likelihoods = options.linearise(
            model,
            examples,
            self._space,
            wrapper=self,
            monitor=progress,
            known=self._stored_likelihoods(),
        )
        settings = options.settings(linear, likelihoods, batch_size)
        size = linear.product_batch_size(0, settings.memory_budget, settings.batch_size)
        for batch in rebatch(validation or (), size):
            Labeller(linear, likelihoods)(batch)  # Refuses bad labels now, and not after the solve.
        labeller = Labeller(linear, likelihoods, class_weight)
        curvature = Curvature.of(labeller, examples, settings, progress).with_totals()
        if kl:
            check_boundable(curvature)
        prior = options.prior(will_be_tuned=validation is not None)
        if options.prior_scale == "weight_decay":
            curvature, prior = from_weight_decay(curvature, prior)
        method = options.method_for(curvature, validation)
        progress.begin(
            f"Fitting the posterior over {linear.size:,} weights to {examples.count:,} examples: "
            f"method {method}, likelihood {', '.join(each.name for each in likelihoods)}"
        )
        fitted, scales = fit_posterior(curvature, prior, method, options.shift_mean, validation)
        if validation is None:
            diagnostics.warn_about_noise(curvature, scales)
            diagnostics.warn_if_underconfident(curvature, fitted.predictor)
        if kl:
            fitted = with_kl(curvature, prior, fitted, scales.noise)
        seen = [Seen.of(each) for each in (examples, validation) if each]
        fitted = fitted._replace(seen=seen, columns=columns)
        progress.end()
        self._untracked.fitted = fitted
        return progress.history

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
        """What `fit` will do with these arguments, and what it will cost. Print the result.

        It reads the data once and times a few batches. It changes nothing, but it uses up a
        generator as `fit` would.
        """
        inspect.signature(self.fit).bind(x, y, **others)
        model, options = self._untracked.model, self._untracked.options
        examples, validation = training_and_validation(
            (x, y, sample_weight),
            validation_data,
            validation_split,
            expected=expected_inputs(model),
            batch_size=batch_size,
            steps=steps_per_epoch,
            validation_steps=validation_steps,
        )
        linear, likelihoods = options.linearise(
            model, examples, self._space, check=False, known=self._stored_likelihoods()
        )
        settings = options.settings(linear, likelihoods, batch_size)
        curvature = Curvature(
            linear, Labeller(linear, likelihoods), examples, settings, Monitor(), None
        )
        method, count = (
            options.method_for(curvature, validation),
            validation.count if validation else 0,
        )
        return plan_fit(curvature, options.prior(), method, options.shift_mean, count)

    @full_float32()
    def update(
        self,
        x: Any,
        y: Any = None,
        *,
        batch_size: int | None = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        steps: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        verbose: Verbose = "auto",
    ) -> keras.callbacks.History:
        """Take in new data, with the present posterior as its prior and without the old data.

        The mean moves towards the new labels, whatever `shift_mean` was. The weights that the
        network is linearised at, the scales and the calibration stay. It works for every
        method but `"rto"`, and the arguments are those of `fit`.
        """
        earlier, options = self._fitted(), self._untracked.options
        progress, kl = Progress(self, callbacks, verbose), "kl" in self._untracked.needs
        earlier.predictor.linear.check_unchanged()
        check_columns(x, earlier.columns)
        expected = expected_inputs(self._untracked.model)
        examples = open_examples((x, y, sample_weight), expected, steps, batch_size)
        require_labels(examples.probe)
        linear = earlier.predictor.linear.checked_on(examples.probe.x).for_inputs_of(
            examples.largest
        )
        labeller = Labeller(linear, earlier.predictor.likelihoods, class_weight)
        settings = options.settings(linear, labeller.likelihoods, batch_size)
        curvature = Curvature.of(labeller, examples, settings, progress)
        progress.begin(f"Updating the posterior with {examples.count:,} examples")
        fitted = update_posterior(earlier, curvature, options.prior(), kl)
        # New data is often little, and would be lost in a sample of all the data.
        updates = Seen.of(examples, earlier.seen[2] if len(earlier.seen) > 2 else None)
        fitted = fitted._replace(seen=[*earlier.seen[:2], updates], columns=earlier.columns)
        progress.end()
        self._untracked.fitted = fitted
        return progress.history


def _keys_name_the_outputs(model: keras.Model) -> bool:
    """Given the layers' names instead, an older Keras would find no output for a metric."""
    outputs = getattr(model, "output", None)
    flat = isinstance(outputs, Mapping) and not any(map(keras.tree.is_nested, outputs.values()))
    return flat and set(outputs or ()) != set(model.output_names)
