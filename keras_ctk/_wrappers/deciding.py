"""Intervals, sets and acceptance, with guarantees after `conformalize`, and serving them.

The examples continue the example of `ConnectivityLaplace`.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import keras
import numpy as np

from keras_ctk._base import arguments
from keras_ctk._base.types import Array, Tensor, Verbose
from keras_ctk._bounds.errors import position_shares
from keras_ctk._bounds.independence import check_not_repeated
from keras_ctk._data.batch import Batch
from keras_ctk._data.seen import Seen, example_hashes
from keras_ctk._decisions import selection
from keras_ctk._decisions.scores import Scores, collect
from keras_ctk._decisions.top_classes import TopClasses, top_classes
from keras_ctk._likelihoods.predictive import Prediction, Region
from keras_ctk._likelihoods.scores import Scored
from keras_ctk._posterior.fitted import Fitted
from keras_ctk._prediction.summaries import KeepMoments, Predict
from keras_ctk._saving.export import Served, export
from keras_ctk._wrappers.inputs import Inputs
from keras_ctk._wrappers.posterior_layer import PosteriorLayer
from keras_ctk._wrappers.predicting import Predicting

_SET_BYTES = 3
"""For each class: in its batch's set, in the joined sets, and in their NumPy array."""


class Deciding(Predicting):
    """Adds the decisions. They take exact derivatives, and so agree with those of an export."""

    def conformalize(
        self,
        x: Any,
        y: Any = None,
        *,
        groups: Any = None,
        sample_weight: Any = None,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> None:
        """Keeps the scores of held-out examples, to guarantee intervals, sets and `accept`.

        The guarantees hold on average over new examples that are exchangeable with these, and not
        for each input. It takes one prediction pass. If it fails, the earlier scores stay.

        A later `fit` or `update` ends the guarantee. Intervals, quantiles, sets and their exports
        are then refused until you call this method again.

        Args:
            x: Examples that neither training nor tuning has seen, in any form that `fit` takes.
                None gives the guarantee up, so that the posterior's own probabilities are used.
            y: Their labels, unless `x` holds them.
            groups: The name of each example's group, such as its site or device. Intervals and
                sets can then be guaranteed in each group. `x` must be arrays.
            sample_weight: 0 for the examples or positions to leave out, and 1 for the rest.
            batch_size: The most examples to compute on at once. Defaults to 512, or fewer if
                memory requires it.
            steps: How many batches to read. Data that never ends needs it.
            verbose: 0 for no progress bar. By default one appears after two seconds.

        Raises:
            RuntimeError: If the wrapper is not fitted, or its model has changed since `fit`.
            ValueError: If a weight is not 0 or 1, or the examples are recognised as ones that the
                posterior has seen. After loading, a few hundred of those can go unnoticed.

        Example:
            >>> bayes.conformalize(x_cal, y_cal)
            >>> bayes.report.num_conformal
            200
        """
        with self._state.changing():
            given = x, batch_size, steps, verbose, y, sample_weight
            inputs = Inputs(self._fitted(), *given, self._workers())
            gives_up = x is None and y is None
            scores, count = (None, 0) if gives_up else _scores(inputs, groups, self._seed)
            report = replace(inputs.fitted.report, num_conformal=count)
            self._state.fitted = replace(
                inputs.fitted, scores=scores, report=report, guarantee_ended=False
            )

    def predict_interval(
        self,
        x: Any,
        coverage: float = 0.95,
        *,
        joint: bool = False,
        groups: Any = None,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> tuple[Any, Any]:
        """Returns a regression's central intervals, which hold y with a given probability.

        The probability is the posterior's own, or after `conformalize` a guarantee.

        Args:
            x: The inputs, in any form that `fit` takes. Labels in a dataset are ignored.
            coverage: The probability, between 0 and 1.
            joint: Whether it is the probability that all of an example's outputs are inside at
                once. By default it holds for each output alone.
            groups: The group of each example, to guarantee the coverage in each group. It needs
                `conformalize` with groups. A small or unseen group gets infinite intervals.
            batch_size: The most examples to compute on at once. Defaults to 512, or fewer if
                memory requires it.
            steps: How many batches to read. Data that never ends needs it.
            verbose: 0 for no progress bar. By default one appears after two seconds.

        Returns:
            `(lower, upper)`: float64 arrays in the shapes and structure of the model's outputs.
            The ends are None for an output that is a classifier.

        Raises:
            RuntimeError: If the wrapper is not fitted, or its guarantee has ended.
            ValueError: If every output is a classifier.

        Example:
            >>> bayes.conformalize(x_cal, y_cal)
            >>> lower, upper = bayes.predict_interval(x_test, 0.9)
            >>> round(float(np.mean((lower <= y_test) & (y_test <= upper))), 1)
            0.9
        """
        inputs = Inputs(self._fitted(), x, batch_size, steps, verbose)
        _require_regression(inputs.fitted)
        found = _regions(inputs, groups, coverage, joint=joint)
        return inputs.pack(_field(found, "lower")), inputs.pack(_field(found, "upper"))

    def predict_quantiles(
        self,
        x: Any,
        q: Any,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> Any:
        """Returns a regression's quantiles of y.

        After `conformalize` they are guaranteed one-sided limits. For a level q from 0.5 on, y is
        at most the result with probability q or more. For a lower level, y is at least the result
        with probability 1 − q or more.

        Args:
            x: The inputs, in any form that `fit` takes. Labels in a dataset are ignored.
            q: A level between 0 and 1, or an array of them.
            batch_size: The most examples to compute on at once. Defaults to 512, or fewer if
                memory requires it.
            steps: How many batches to read. Data that never ends needs it.
            verbose: 0 for no progress bar. By default one appears after two seconds.

        Returns:
            A NumPy array with the axes of `q` and then those of the model's output. A model with
            several outputs gets one for each, in their structure, with None for a classifier.

        Raises:
            RuntimeError: If the wrapper is not fitted, or its guarantee has ended.
            ValueError: If a level is not between 0 and 1, or every output is a classifier.

        Example:
            >>> bayes.predict_quantiles(x_test, [0.1, 0.5, 0.9]).shape
            (3, 200, 1)
        """
        inputs = Inputs(self._fitted(), x, batch_size, steps, verbose)
        _require_regression(inputs.fitted)
        return inputs.pack(inputs.fitted.decisions.quantiles(q)(inputs.predictions()))

    def predict_set(
        self,
        x: Any,
        coverage: float = 0.95,
        *,
        by_class: bool = False,
        groups: Any = None,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> Any:
        """Returns, for each example of a classifier, the set of classes that it may belong to.

        It is the smallest set that has the given probability. After `conformalize`, it is a set
        that is guaranteed to hold the true class so often. If the model ends in a sigmoid, a set
        must hold every label that is 1.

        Args:
            x: The inputs, in any form that `fit` takes. Labels in a dataset are ignored.
            coverage: The probability, between 0 and 1.
            by_class: Whether to guarantee the coverage for each true class. It needs
                `conformalize`.
            groups: The group of each example, to guarantee the coverage in each group. It needs
                `conformalize` with groups. A small or unseen group gets full sets.
            batch_size: The most examples to compute on at once. Defaults to 512, or fewer if
                memory requires it.
            steps: How many batches to read. Data that never ends needs it.
            verbose: 0 for no progress bar. By default one appears after two seconds.

        Returns:
            A NumPy array of booleans, shaped like the probabilities. A model with several outputs
            gets one for each, in their structure, with None for a regression.

        Raises:
            RuntimeError: If the wrapper is not fitted, its guarantee has ended, or `by_class` is
                set before `conformalize`.
            ValueError: If no output is a classifier.

        Example:
            >>> classifier.predict_set(np.array([[0.0], [3.0]]), 0.9).tolist()
            [[True, True], [False, True]]
        """
        inputs = Inputs(self._fitted(), x, batch_size, steps, verbose)
        if not any(family.classifies for family in inputs.fitted.ensemble.families):
            raise ValueError("Sets are for classifiers. For regression, use `predict_interval`.")
        return inputs.pack(_field(_regions(inputs, groups, coverage, by_class=by_class), "set"))

    def predict_top_k(
        self,
        x: Any,
        k: int = 5,
        *,
        coverage: float | None = None,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> Any:
        """Returns the k likeliest classes of each example or token, with their probabilities.

        It keeps nothing of the other classes, so it suits an output over a large vocabulary.

        Args:
            x: The inputs, in any form that `fit` takes. Labels in a dataset are ignored.
            k: How many classes to return, or all of them if there are fewer.
            coverage: If it is given, the result also has the size of each set of `predict_set`.
            batch_size: The most examples to compute on at once. Defaults to 512, or fewer if
                memory requires it.
            steps: How many batches to read. Data that never ends needs it.
            verbose: 0 for no progress bar. By default one appears after two seconds.

        Returns:
            A `TopClasses` of NumPy arrays. A model with several outputs gets one for each, in their
            structure, with None for an output that does not choose one class among several.

        Raises:
            RuntimeError: If the wrapper is not fitted, or `coverage` is given and its guarantee has
                ended.
            ValueError: If no output chooses one class among several.

        Example:
            >>> top = classifier.predict_top_k(np.array([[-3.0], [3.0]]), k=1)
            >>> top.classes.tolist(), top.probabilities.round(1).tolist()
            ([[0], [1]], [[1.0], [1.0]])
        """
        arguments.whole("k", k)
        inputs = Inputs(self._fitted(), x, batch_size, steps, verbose)
        chooses = [e.classifies and not e.binary for e in inputs.fitted.ensemble.families]
        if not any(chooses):
            raise ValueError(
                "`predict_top_k` is for classifiers that choose one class among several, as with a "
                "softmax. For a regression or a sigmoid, use `predict`."
            )
        rule = None if coverage is None else inputs.fitted.decisions.regions(coverage)

        def fields(predictions: list[Prediction], _: slice) -> list[list[Tensor]]:
            regions = rule(predictions) if rule else [None] * len(chooses)
            triples = zip(predictions, regions, chooses, strict=True)
            return [top_classes(p, k, region) if wanted else [] for p, region, wanted in triples]

        found = inputs.mapped(fields, exact=rule is not None)
        return inputs.pack([TopClasses(*each) if each else None for each in found])

    def accept(
        self,
        x: Any,
        risk: float,
        *,
        delta: float = 0.05,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> Array:
        """Returns, for each example of a classifier, whether its answer can be taken unchecked.

        With probability 1 − `delta` over the examples of `conformalize`, at most `risk` of the
        accepted examples are wrong. An example with several labels is wrong if any of them is.

        Args:
            x: The inputs, in any form that `fit` takes. Labels in a dataset are ignored.
            risk: The highest error rate to allow among the accepted examples.
            delta: The chance that the guarantee fails.
            batch_size: The most examples to compute on at once. Defaults to 512, or fewer if
                memory requires it.
            steps: How many batches to read. Data that never ends needs it.
            verbose: 0 for no progress bar. By default one appears after two seconds.

        Returns:
            A NumPy array of booleans, of shape `(N,)`.

        Raises:
            RuntimeError: If the wrapper has not been fitted and conformalized.
            ValueError: If no output is a classifier.

        Example:
            >>> classifier.conformalize(x_cal, y_cal > 0)
            >>> classifier.accept(np.array([[0.0], [3.0]]), risk=0.1).tolist()
            [False, True]
        """
        inputs = Inputs(self._fitted(), x, batch_size, steps, verbose)
        rule = inputs.fitted.decisions.acceptance(risk, delta)
        return np.asarray(inputs.mapped(lambda predictions, _: rule(predictions), True))

    def familiarity(
        self,
        x: Any,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> Array:
        """Returns a p-value for each example, which is small if it is unlike the validation data.

        On new examples from the validation data's source it is uniform, so `familiarity(x) < 0.01`
        raises a false alarm for 1% of them. With n validation examples it is at least 1/(n + 1).

        Args:
            x: The inputs, in any form that `fit` takes. Labels in a dataset are ignored.
            batch_size: The most examples to compute on at once. Defaults to 512, or fewer if
                memory requires it.
            steps: How many batches to read. Data that never ends needs it.
            verbose: 0 for no progress bar. By default one appears after two seconds.

        Returns:
            A NumPy array of shape `(N,)`.

        Raises:
            RuntimeError: If the wrapper was not fitted with validation data.

        Example:
            >>> (bayes.familiarity(np.array([[0.5], [50.0]])) < 0.02).tolist()
            [False, True]
        """
        inputs = Inputs(self._fitted(), x, batch_size, steps, verbose)
        rule = inputs.fitted.decisions.familiarity()
        return np.concatenate([rule(results) for _, results in inputs.stream(KeepMoments())])

    def select(
        self,
        x: Any,
        n: int,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> Array:
        """Chooses the examples of an unlabelled pool that should be labelled next.

        They are uncertain, typical of other uncertain examples, and unlike each other. It takes one
        prediction pass, and its memory does not grow with the pool.

        Args:
            x: The pool, in any form that `fit` takes. Do not shuffle it, since the result counts
                the examples in the order in which they come.
            n: How many to choose, up to 20,000.
            batch_size: The most examples to compute on at once. Defaults to 512, or fewer if
                memory requires it.
            steps: How many batches to read. Data that never ends needs it.
            verbose: 0 for no progress bar. By default one appears after two seconds.

        Returns:
            Their indices as a NumPy array of shape `(n,)`, best first.

        Raises:
            RuntimeError: If the wrapper is not fitted, or its model has changed since `fit`.
            ValueError: If `n` is over the limit, or larger than the pool.

        Example:
            >>> classifier.select(x_test, 10).shape
            (10,)
        """
        if arguments.whole("n", n) > selection.MOST_PICKS:
            raise ValueError(
                f"`n` is {n:,}, and the limit is {selection.MOST_PICKS:,}. Split the pool at "
                "random, and select from each part."
            )
        inputs = Inputs(self._fitted(), x, batch_size, steps, verbose)
        ensemble, batches = (
            inputs.fitted.ensemble,
            inputs.stream(Predict(features=True), exact=False),
        )
        pool = (selection.described(ensemble.families, ensemble.mix(each)) for _, each in batches)
        return selection.choose(pool, n, self._seed)

    def as_layer(
        self,
        name: str | None = None,
        *,
        coverage: float | None = None,
        risk: float | None = None,
        **options: Any,
    ) -> keras.Layer:
        """Returns a Keras layer that predicts, for use inside a larger model.

        It keeps the posterior and the scores as they are now, whatever this wrapper does later.

        Args:
            name: The layer's name.
            coverage: As for `export`.
            risk: As for `export`.
            **options: As for `export`.

        Returns:
            A layer that maps the model's inputs to a dict of the tensors that `export` serves.

        Raises:
            RuntimeError: If the wrapper is not fitted, or lacks what an option needs.
            TypeError: If an option is unknown.

        Example:
            >>> inputs = keras.Input((1,))
            >>> found = bayes.as_layer(coverage=0.9)(inputs)
            >>> keras.Model(inputs, found["upper"] - found["lower"]).output_shape
            (None, 1)
        """
        served = Served.of(coverage, risk, options)
        frozen = self._frozen()
        frozen._state.fitted = frozen._fitted().with_aggregate_familiarity()
        return PosteriorLayer(frozen, served=dataclasses.asdict(served), name=name)

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        *,
        jit_compile: bool = False,
        coverage: float | None = None,
        risk: float | None = None,
        **options: Any,
    ) -> None:
        """Writes a model that TensorFlow, LiteRT or ONNX Runtime serves without this package.

        It takes any batch size. It returns `"mean"` and `"stddev"`, or `"probabilities"`, and
        `"total"`, `"aleatoric"` and `"epistemic"`. With several outputs, each name starts with its
        output's name. A SavedModel's endpoint is `serve`, which is also its default signature.

        A LiteRT or ONNX file is run and compared with Python before it replaces any earlier file.

        Args:
            filepath: The folder of a SavedModel, or else the file to write.
            format: `"tf_saved_model"`, `"litert"` or `"onnx"`. The last two need the extra of that
                name, and are for a `Distilled` or a posterior over the last layer.
            verbose: False to print nothing.
            input_signature: The inputs' specs, as for `keras.Model.export`. By default they are the
                model's own, or for a KerasHub task the raw text or images that it takes.
            jit_compile: Whether a SavedModel is compiled with XLA, which the server then needs.
            coverage: Adds `"lower"` and `"upper"` of `predict_interval`, or `"set"` of
                `predict_set`, at this coverage.
            risk: Adds `"accept"`, the result of `accept` at this risk.
            **options: The arguments `joint`, `by_class` and `delta` of those methods, and
                `familiarity=True`, which adds `"familiarity"`.

        Raises:
            RuntimeError: If the wrapper is not fitted, or lacks what an option needs.
            TypeError: If an option is unknown.
            ValueError: If the format cannot hold the posterior or one of the model's layers.
            ImportError: If the format's extra is not installed.

        Example:
            >>> import tensorflow as tf
            >>> bayes.export("served", coverage=0.9, verbose=False)
            >>> served = tf.saved_model.load("served")
            >>> sorted(served.serve(tf.ones((1, 1))))
            ['aleatoric', 'epistemic', 'lower', 'mean', 'stddev', 'total', 'upper']
        """
        decisions = self._fitted().with_aggregate_familiarity().decisions
        served = Served.of(coverage, risk, options)
        names = export(decisions, served, filepath, format, input_signature, jit_compile)
        if verbose is not False:
            print(f"Exported the model to {filepath}. It returns {names}.")

    def _frozen(self) -> Self:
        """Returns a copy that shares the present state, and does not follow later changes."""
        raise NotImplementedError

    def _bands(self, x: Any, coverage: float) -> Any:
        """Returns each regression's lower ends, means and upper ends from one pass, for a plot."""
        inputs = Inputs(self._fitted(), x)
        _require_regression(inputs.fitted)
        rule, predictions = inputs.fitted.decisions.regions(coverage), inputs.predictions()
        pairs = zip(rule(predictions), predictions, strict=True)
        return inputs.pack(
            [None if "set" in r else np.stack([r["lower"], p.mean, r["upper"]]) for r, p in pairs]
        )

    def _coverages(self, x: Any, y: Any, levels: Sequence[float]) -> Array:
        """Returns the mean share of an example's labels that is covered at each level."""
        inputs, sums, count = Inputs(self._fitted(), x, y=y), np.zeros(len(levels)), 0.0
        rules = list(map(inputs.fitted.decisions.regions, levels))
        for _, heads in inputs.scored():
            regions = [rule([each.prediction for each in heads]) for rule in rules]
            for n, (family, _, labels, weight) in enumerate(heads):
                shares = position_shares(weight).numpy()
                covered = (np.mean(family.covers(each[n], labels), -1) for each in regions)
                sums, count = sums + [np.sum(shares * c) for c in covered], count + shares.sum()
        return sums / count


def _regions(
    inputs: Inputs, groups: Any, coverage: float, joint: bool = False, by_class: bool = False
) -> list[Region]:
    decisions = inputs.fitted.decisions
    if groups is None:
        rule = decisions.regions(coverage, joint, by_class)
        return list(inputs.mapped(lambda predictions, _: rule(predictions), True, _SET_BYTES))
    if by_class:
        raise ValueError(
            "The coverage holds for each class or for each group. Pass one of the two."
        )
    by_group = decisions.regions_by_group(inputs.keys(groups), coverage, joint)
    return list(inputs.mapped(by_group, True, _SET_BYTES))


def _scores(inputs: Inputs, groups: Any, seed: int) -> tuple[Scores, int]:
    """Returns the scores of these examples and their number, unless they have been seen."""
    fitted, keys = inputs.fitted, []

    def batches() -> Iterator[list[Scored]]:
        for batch, scored in inputs.scored():
            labels, weights = [each.y for each in scored], [each.weight for each in scored]
            keys.append(example_hashes(Batch(batch.x, labels, weights)))
            yield scored

    several = [len(h.shape) > 1 or h.positions_last for h in fitted.ensemble.signature.heads]
    scores = collect(batches(), several, seed, None if groups is None else inputs.keys(groups))
    found = np.concatenate(keys)
    known = Seen.pooled([fitted.seen, fitted.tuned_on, fitted.unlabelled])
    if share := known.share_of(Seen.of(keys), any_labels=True):
        raise ValueError(
            f"About {share:.0%} of these inputs are ones that this model was fitted or "
            "tuned on, so their scores are too good. Pass examples that nothing has seen."
        )
    if inputs.steps is not None:
        check_not_repeated(found)
    return scores, len(found)


def _require_regression(fitted: Fitted) -> None:
    if all(family.classifies for family in fitted.ensemble.families):
        raise ValueError(
            "Intervals and quantiles are for regression, and this model is a classifier. Use "
            "`predict` for its probabilities, or `predict_set`."
        )


def _field(regions: list[Region], name: str) -> list[Array | None]:
    return [np.asarray(each[name]) if name in each else None for each in regions]
