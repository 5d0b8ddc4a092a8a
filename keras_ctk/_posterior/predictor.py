"""Predictions from a fitted posterior: always f + Jc, through the linearised network."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Nest, Tensor
from keras_ctk._data.batch import Batch, example_shapes, example_size
from keras_ctk._data.run import Feed, batch_size_within, each
from keras_ctk._data.step import XLA_ERRORS, Step
from keras_ctk._data.traced import Traced
from keras_ctk._jacobian.linearisation import SMALL_WORK, Linearisation
from keras_ctk._jacobian.routes import Point
from keras_ctk._likelihoods.base import DRAWS, FEWEST_DRAWS, Calibration, Likelihood, domains
from keras_ctk._likelihoods.classes import narrow_root
from keras_ctk._likelihoods.scores import Scored
from keras_ctk._network.last_hidden import mean_over_positions
from keras_ctk._network.network import ALTERED
from keras_ctk._posterior.covariance import Covariance
from keras_ctk._posterior.noise.model import Noise

Query = Literal[
    "predictive", "votes", "correlated", "features", "diagonal", "outputs", "joint", "tuning"
]
"""The predictive distribution; that and the chance that a draw gives each answer; that and the
covariance of an example's outputs; that and, with the first head, the mean of the last hidden
"features" over an example's positions; the Gaussian over the outputs with that much covariance; or
its mean, `Covariance.tuning_root`, the factor on σ and the features."""
Answer = list[dict[str, Tensor]]
"""For each head, tensors whose first axes are those of the model's output."""
_MOST_BYTES = 2**27
"""Larger batches are slower, since they outgrow the caches."""
_WITH_FEATURES = ("features", "tuning")
_FLOAT64 = ("root", "covariance")
_UNBOUNDED = ("stddev", "aleatoric")
"""A distribution with heavy tails may have no variance."""


@dataclass(frozen=True, eq=False)
class Predictor:
    """Answers queries about inputs.

    Attributes:
        mean: μ, as (1, P), if the mean is shifted.
        difference_step: If not 0, `stream` takes the samples' images by forward differences.
    """

    linear: Linearisation
    likelihoods: Sequence[Likelihood]
    covariance: Covariance
    mean: Tensor | None
    calibrations: list[Calibration]
    noises: list[Noise]
    memory_budget: float
    difference_step: float = 0.0
    _steps: dict[Query, Step] = field(init=False, default_factory=dict)
    _functions: dict[Query, Traced] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.check_routes(self._uses(bool(self.difference_step)))

    def check_routes(self, products: Sequence[str] | None = None) -> None:
        """Run the self-checks that are still due, outside any graph of the user's."""
        due = self._uses(False) if products is None else products
        results = map(self.linear.products.route, due)
        if tf.executing_eagerly() or set(due) <= set(self.linear.products.passed()):
            list(results)
            return
        # A new thread is outside the graph. `tf.init_scope` is too, but it stops all tapes.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(list, results).result()

    def check_unchanged(self) -> None:
        self.linear.check_unchanged()

    @property
    def members(self) -> Sequence["Predictor"]:
        """As a mixture has them."""
        return [self]

    def split(self, answer: Answer) -> list[Answer]:
        """Each member's."""
        return [answer]

    @functools.cached_property
    def arrays(self) -> dict[str, Tensor]:
        more = {f"noise {n}": each.varying for n, each in enumerate(self.noises)}
        more["mean"] = self.mean
        return self.covariance.tensors() | {k: v for k, v in more.items() if v is not None}

    def _uses(self, differences: bool) -> list[str]:
        product = "jvp" if self.covariance.num_samples else self.linear.dense_uses
        return sorted({product} - ({"jvp"} if differences else set()) | self._mean_uses)

    @property
    def _mean_uses(self) -> set[str]:
        return set() if self.mean is None else {"jvp"}

    def stream(
        self, query: Query, batches: Iterable[Batch], most: int
    ) -> Iterator[tuple[Batch, Answer]]:
        """Each batch with its answer as NumPy arrays."""
        step = self.difference_step
        if query not in self._steps:
            self._steps[query] = self.linear.step(
                functools.partial(self._fed, query, step),
                *self._uses(bool(step)),
                key=self._key(query, step),
                inputs_only=True,
            )

        for _, alike in itertools.groupby(batches, lambda batch: example_shapes(batch.x)):
            first = next(alike)
            size = self.batch_size(query, first.x, most)
            whole = itertools.chain([first], alike)  # noqa: B031
            for batch, answer in each(self._steps[query], whole, size, *self.state()):
                self.linear.check_if_traced()
                self._check_finite(answer)
                yield batch, answer

    def __call__(self, query: Query, x: Nest, most: int) -> Answer:
        """The answer for tensors, differentiable in them, and usable inside a `tf.function`."""
        if query not in self._functions:
            self.check_routes()
            self._functions[query] = self.linear.traced(
                functools.partial(self._fed, query, 0), *self._uses(False), key=self._key(query, 0)
            )
        function = self._functions[query]
        if not tf.executing_eagerly():
            return function(Feed(x), *self.state())
        size, answers = self._batch_size(query, x, most), []
        for start in range(0, len(tf.nest.flatten(x)[0]), size):
            piece = tf.nest.map_structure(lambda leaf, i=start: leaf[i : i + size], x)
            try:
                answers.append(function(Feed(piece), *self.state()))
            except XLA_ERRORS as error:
                if not self.linear.fall_back(self._uses(False), piece, error):
                    raise
                del self._functions[query]
                return self(query, x, most)
            self.linear.check_if_traced()
            self._check_finite(answers[-1])
        return concatenate(answers)

    def check_memory(self, query: Query, count: int) -> None:
        """Refuse an answer for this many examples if its covariance cannot be held."""
        if query == "joint":
            arguments.within_budget(
                f"The joint distribution over {count:,} inputs",
                16 * count * self._outputs * self._columns,
                self.memory_budget,
                'Pass fewer inputs, or use `covariance="outputs"`',
            )
        elif query == "correlated":
            arguments.within_budget(
                f"A covariance over {self._outputs:,} outputs for each of {count:,} inputs",
                32 * count * self._outputs**2,
                self.memory_budget,
                'Pass fewer inputs at a time, use `covariance="diagonal"`',
            )

    def _fed(self, query: Query, step: float, feed: Feed, *state: Any) -> Answer:
        """`stream` and `__call__` both trace this, and so share their graphs."""
        return self.answer(query, feed.x, *state, difference_step=step)

    def _key(self, query: Query, step: float) -> tuple[Any, ...]:
        return "answer", query, step, self.covariance.output_root, *self.likelihoods

    @property
    def _outputs(self) -> int:
        return sum(math.prod(head.shape) for head in self.linear.structure.heads)

    @property
    def _columns(self) -> int:
        return self.covariance.num_samples or self.linear.size

    def batch_size(self, query: Query, x: Nest, most: int) -> int:
        """That of `stream`."""
        return self._batch_size(query, x, most, bool(self.difference_step))

    def _batch_size(self, query: Query, x: Nest, most: int, differences: bool = False) -> int:
        """It refuses inputs that the model cannot take, or that the budget cannot hold."""
        outputs, budget = self.linear.output_size(x), self.memory_budget
        vectors = 0 if differences else self.covariance.num_samples or outputs
        draws = max(each.num_draws for each in self.likelihoods)
        wider = {"predictive": draws, "votes": DRAWS if draws else 0, "correlated": draws + outputs}
        wider |= {"features": draws, "tuning": min(draws, FEWEST_DRAWS)}
        per_example = 24 * outputs * (self._columns + wider.get(query, 0))
        remedy = "Lower `num_samples`, use shorter or smaller inputs"
        arguments.within_budget("One prediction", per_example, max(budget, SMALL_WORK), remedy)
        most = self.linear.for_inputs_of(example_size(x)).product_batch_size(vectors, budget, most)
        # The network's own time falls with the batch size, and that of the averaging rises.
        share = budget / 8 if differences else min(budget / 8, _MOST_BYTES)
        return batch_size_within(share, per_example, most)

    def state(self) -> tuple[Point, dict[str, Tensor], list[Calibration]]:
        return self.linear.point, self.arrays, self.calibrations

    def answer(
        self,
        query: Query,
        x: Nest,
        point: Point,
        arrays: dict[str, Tensor],
        calibrations: list[Calibration],
        *,
        difference_step: float = 0.0,
    ) -> Answer:
        """Inside a trace, and from the given `state`."""
        linear, x = self.linear, self.linear.features(point, x)
        if query in _WITH_FEATURES or any(noise.varying for noise in self.noises):
            forward, hidden = linear.with_last_hidden(point, x)
        else:
            forward = linear.forward(point, x)
        means = forward.outputs
        if "mean" in arrays:
            shifts = linear.jvp(point, x, arrays["mean"])
            means = [mean + shift[0] for mean, shift in zip(means, shifts, strict=True)]
        answer, covariance = [], self.covariance
        roots = covariance.tuning_root if query == "tuning" else covariance.output_root
        for n, root in enumerate(roots(linear.by_differences(difference_step), point, arrays, x)):
            likelihood, varying = self.likelihoods[n], arrays.get(f"noise {n}")
            factors = None if varying is None else varying.factors(hidden[n])
            tensors = _of_head(query, likelihood, means[n], root, calibrations[n], factors)
            tensors["mask"] = forward.masks[n]
            head, shape = linear.structure.heads[n], tf.shape(forward.native[n])
            has_units = bool(head.shape) and not head.positions_last
            positions = shape[:-1] if has_units else shape
            for name, tensor in tensors.items():
                entropy = likelihood.classifies and name in ("aleatoric", "epistemic")
                tensor = _unarrange(tensor, positions, keep_units=has_units and not entropy)
                tensors[name] = tensor if name in _FLOAT64 else tf.cast(tensor, linear.dtype)
            answer.append(tensors)
        if query in _WITH_FEATURES:
            answer[0]["features"] = mean_over_positions(hidden[0], forward.masks[0])
        return answer

    def _check_finite(self, answer: Answer) -> None:
        for name, tensor in (pair for tensors in answer for pair in tensors.items()):
            if np.isnan(tensor).any() or (name not in _UNBOUNDED and np.isinf(tensor).any()):
                raise ValueError(
                    "The model's outputs or gradients are NaN or infinite on some of these inputs. "
                    "Check that they are scaled as they were in training. "
                    f"{domains(self.likelihoods)}{ALTERED}"
                )


def scored(likelihoods: Sequence[Likelihood], labelled: Batch, answer: Answer) -> list[Scored]:
    """A predictive answer beside its labels, head by head."""
    found = []
    for likelihood, tensors, y, weight in zip(
        likelihoods, answer, labelled.y, labelled.weight, strict=True
    ):
        arranged = {name: np.reshape(t, (*y.shape[:2], -1)) for name, t in tensors.items()}
        found.append(Scored(likelihood, arranged, y, weight * arranged["mask"]))
    return found


def concatenate(answers: list[Answer]) -> Answer:
    """Join the answers for several batches."""

    def join(*parts: Tensor) -> Tensor:
        if len({tuple(part.shape[1:]) for part in parts}) > 1:
            raise ValueError(
                "The outputs differ in length from batch to batch, so they cannot be returned as "
                "one array. Pad the inputs to one length, or predict one batch at a time."
            )
        return tf.concat(parts, 0)

    return tf.nest.map_structure(join, *answers)


def _unarrange(tensor: Tensor, positions: Tensor, keep_units: bool) -> Tensor:
    """(B, T, K, ...) with the model's own axes in place of B and T, and without K if asked."""
    first = 2 if keep_units else 3
    result = tf.reshape(tensor, tf.concat([positions, tf.shape(tensor)[first:]], 0))
    return tf.ensure_shape(result, [*[None] * positions.shape[0], *tensor.shape[first:]])


def _of_head(
    query: Query,
    likelihood: Likelihood,
    mean: Tensor,
    root: Tensor,
    calibration: Calibration,
    factors: Tensor | None,
) -> dict[str, Tensor]:
    """`factors` are on σ, if it varies."""
    if query == "tuning":
        return {"mean": mean, "root": root} | ({} if factors is None else {"factors": factors})
    if query in ("diagonal", "outputs", "joint"):
        root = tf.cast(root, tf.float64) * calibration.spread[..., None]
        return {"mean": mean, **_covariance(query, root)}
    if factors is not None:
        calibration = calibration._replace(noise=calibration.noise * factors)
    tensors = likelihood.predictive(mean, root, calibration)
    if query == "votes" and likelihood.classifies:
        tensors["votes"] = likelihood.votes(mean, root, calibration)
    if query == "correlated" and likelihood.multivariate:
        root = root[..., : tensors["prediction"].shape[-1], :]
        root = tf.cast(root, tf.float64) * calibration.spread[..., None]
        flat = tf.reshape(root, [tf.shape(root)[0], -1, tf.shape(root)[-1]])
        tensors["covariance"] = tf.einsum("btkr,bmr->btkm", root, flat)
    return tensors


def _covariance(query: Query, root: Tensor) -> dict[str, Tensor]:
    if query == "diagonal":
        variance = tf.reduce_sum(tf.square(root), -1)
        # The square root's gradient at zero is infinite, and would turn others into NaN.
        safe = tf.sqrt(tf.where(variance == 0, tf.ones_like(variance), variance))
        return {"deviation": tf.where(variance == 0, tf.zeros_like(variance), safe)}
    return {"root": narrow_root(root) if query == "outputs" else root}
