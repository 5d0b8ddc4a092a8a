"""Intervals, sets and acceptance, with guarantees after `conformalize`, and serving them."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import keras
import numpy as np

from keras_ctk._base import arguments
from keras_ctk._base.types import Array, Tensor, Verbose
from keras_ctk._base.warnings import warn
from keras_ctk._bounds.errors import position_shares
from keras_ctk._curvature.labelling import Labeller
from keras_ctk._data.fingerprint import hashes
from keras_ctk._decisions import selection
from keras_ctk._decisions.rules import Decisions
from keras_ctk._decisions.scores import collect, has_labels
from keras_ctk._likelihoods.scores import Scored
from keras_ctk._posterior.predictor import scored
from keras_ctk._saving.export import Served, export
from keras_ctk._wrappers.posterior_layer import PosteriorLayer
from keras_ctk._wrappers.predicting import Predicting


class Deciding(Predicting):
    def conformalize(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> None:
        """Keep the scores of held-out examples, to guarantee intervals, sets and `accept`.

        The guarantees hold on average over new examples that are exchangeable with these, and not
        for each input. It takes one prediction pass. If it fails, the earlier scores stay; `fit`
        and `update` discard them.

        Args:
            x: Examples that neither training nor tuning has seen, in any form that `fit` takes.
            y: Their labels.
            sample_weight: 0 for the examples or positions to leave out, and 1 for the rest.
            batch_size: The most examples to compute on at once.
            steps: How many batches to read from endless data.
            verbose: 0 for no progress bar.
        """
        fitted, inputs = self._fitted(), []
        predictor = fitted.predictor
        labeller = Labeller(predictor.linear, predictor.likelihoods)
        source = self._open(x, y, sample_weight, batch_size, steps)

        def batches() -> Iterator[list[Scored]]:
            for batch, answer in self._stream("predictive", source, batch_size, verbose):
                found = scored(predictor.likelihoods, labeller(batch), answer)
                inputs.append(hashes(batch.x)[has_labels(found)])
                yield found

        several = [len(h.shape) > 1 or h.positions_last for h in predictor.linear.structure.heads]
        scores = collect(batches(), several, self._untracked.options.seed)
        found = np.concatenate(inputs)
        if share := max((each.overlap(found) for each in fitted.seen), default=0):
            raise ValueError(
                f"About {share:.0%} of these inputs are ones that the posterior was fitted or "
                "tuned on, so their scores are too good. Pass examples that nothing has seen."
            )
        if steps is not None and len(np.unique(found)) < 0.99 * len(found):
            warn(
                f"Only {len(np.unique(found)):,} of the {len(found):,} inputs differ. If the data "
                "repeats, the guarantees are invalid: leave out `repeat()`, or lower `steps`."
            )
        report = replace(fitted.report, num_conformal=len(found))
        self._untracked.fitted = fitted._replace(scores=scores, report=report)

    def predict_interval(
        self,
        x: Any,
        coverage: float = 0.95,
        *,
        joint: bool = False,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> tuple[Any, Any]:
        """For regression, `(lower, upper)`: the central interval that holds y with this chance.

        The chance is the posterior's own, or after `conformalize` a guarantee. It is for each
        output alone, or with `joint=True` for all of an example's outputs at once. With several
        outputs, the ends for classifiers are None.
        """
        self._require_regression()
        rule = self._decisions().regions(coverage, joint=joint)
        found = rule(self._answer("predictive", x, batch_size, steps, verbose))
        return self._field(found, "lower"), self._field(found, "upper")

    def predict_set(
        self,
        x: Any,
        coverage: float = 0.95,
        *,
        by_class: bool = False,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> Any:
        """For a classifier, booleans shaped like its probabilities: the classes that it may be.

        It is the smallest set with that probability, or after `conformalize` one that is
        guaranteed to hold the true class so often. `by_class=True` guarantees that for each true
        class, and needs `conformalize`. Behind a sigmoid, a set must hold every label that is 1.
        With several outputs, those of regressions are None.
        """
        if not any(likelihood.classifies for likelihood in self._fitted().predictor.likelihoods):
            raise ValueError("Sets are for classifiers. For regression, use `predict_interval`.")
        rule = self._decisions().regions(coverage, by_class=by_class)
        return self._field(rule(self._answer("predictive", x, batch_size, steps, verbose)), "set")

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
        """For each example of a classifier, whether its likeliest answer can be taken unchecked.

        With probability 1 − `delta` over the examples of `conformalize`, at most `risk` of the
        accepted examples are wrong. An example with several labels is wrong if any of them is.
        """
        rule = self._decisions().acceptance(risk, delta)
        return np.asarray(rule(self._answer("predictive", x, batch_size, steps, verbose)))

    def familiarity(
        self,
        x: Any,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> Array:
        """For each example a p-value, which is small if it is unlike the validation data.

        On new examples from the validation data's source it is uniform, so `familiarity(x) < 0.01`
        raises a false alarm for 1% of them. With n validation examples it is at least 1/(n + 1).
        It needs `validation_data` at `fit`.
        """
        rule, source = self._decisions().familiarity(), self._open(x, None, None, batch_size, steps)
        results = self._stream("tuning", source, batch_size, verbose)
        return np.concatenate([rule(answer) for _, answer in results])

    def select(
        self,
        x: Any,
        n: int,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> Array:
        """The indices of the `n` examples of `x` to label next, best first.

        They are uncertain, typical of other uncertain examples, and unlike each other. It takes one
        prediction pass, and its memory does not grow with the pool. The indices count the examples
        in the order that `x` gives them, so do not shuffle it.
        """
        if arguments.whole("n", n) > selection.MOST_PICKS:
            raise ValueError(
                f"`n` is {n:,}, and the limit is {selection.MOST_PICKS:,}. Split the pool at "
                "random, and select from each part."
            )
        predictor, source = self._fitted().predictor, self._open(x, None, None, batch_size, steps)
        results = self._stream("features", source, batch_size, verbose)
        pool = (selection.described(predictor, answer) for _, answer in results)
        return selection.choose(pool, n, self._untracked.options.seed)

    def as_layer(
        self,
        name: str | None = None,
        *,
        coverage: float | None = None,
        risk: float | None = None,
        **options: Any,
    ) -> keras.Layer:
        """A layer that gives the predictions as a dict of tensors, with the options of `export`.

        It keeps the posterior and the scores as they are now, whatever this wrapper does later.
        """
        served = Served.of(coverage, risk, options)
        return PosteriorLayer(self._frozen(), served=dataclasses.asdict(served), name=name)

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
        """Write a SavedModel that needs nothing but TensorFlow, and XLA only with `jit_compile`.

        Its endpoint `serve`, which is also the default signature, takes any batch size. It returns
        "mean" and "stddev", or "probabilities"; and "total", "aleatoric" and "epistemic".
        `coverage` adds "lower" and "upper", or "set", and `risk` adds "accept". `options` are
        their `joint`, `by_class` and `delta`, and `familiarity=True`, which adds "familiarity".
        """
        arguments.one_of("format", format, ("tf_saved_model",))
        fields = Served.of(coverage, risk, options).fields(self._decisions())
        export(
            self._fitted().predictor,
            fields,
            filepath,
            verbose is not False,
            input_signature,
            jit_compile,
        )

    def _bands(self, x: Any, coverage: float) -> Any:
        """For each regression output its lower end, mean and upper end, from one pass."""
        self._require_regression()
        rule, answer = (
            self._decisions().regions(coverage),
            self._answer("predictive", x, None, None),
        )
        return self._pack(
            [
                np.stack([r["lower"], a["prediction"], r["upper"]]) if "lower" in r else None
                for r, a in zip(rule(answer), answer, strict=True)
            ]
        )

    def _coverages(self, x: Any, y: Any, levels: Sequence[float]) -> Array:
        """For each level, the mean over examples and outputs of the share of labels covered."""
        predictor, rules = self._fitted().predictor, list(map(self._decisions().regions, levels))
        labeller, sums = Labeller(predictor.linear, predictor.likelihoods), np.zeros(len(levels))
        count = 0.0
        for batch, answer in self._stream(
            "predictive", self._open(x, y, None, None, None), None, 0
        ):
            heads = scored(predictor.likelihoods, labeller(batch), answer)
            regions = [rule([each.parameters for each in heads]) for rule in rules]
            for n, (likelihood, _, labels, weight) in enumerate(heads):
                shares = position_shares(weight).numpy()
                covered = (np.mean(likelihood.covers(each[n], labels), -1) for each in regions)
                sums, count = sums + [np.sum(shares * c) for c in covered], count + shares.sum()
        return sums / count

    def _frozen(self) -> Self:
        """A copy that shares the posterior, and does not follow later calls on this one."""
        raise NotImplementedError

    def _decisions(self) -> Decisions:
        fitted = self._fitted()
        return Decisions(fitted.predictor, fitted.scores, fitted.familiarity)

    def _field(self, regions: list[dict[str, Tensor]], name: str) -> Any:
        return self._pack([np.asarray(each[name]) if name in each else None for each in regions])
