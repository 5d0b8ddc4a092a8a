"""A fitted posterior as a `Predictor`. Its outputs are f + Jc, through the linearised network."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._data.batch import example_size
from keras_ctk._data.run import batch_size_within
from keras_ctk._data.step import Step
from keras_ctk._jacobian.batch_sizer import BatchSizer
from keras_ctk._jacobian.linearisation import Linearisation
from keras_ctk._jacobian.steps import product_step
from keras_ctk._likelihoods.base import Calibration, Likelihood
from keras_ctk._likelihoods.many_classes import Draws, as_root
from keras_ctk._network.network import Network
from keras_ctk._network.signature import Signature
from keras_ctk._network.tokens import has_tokens
from keras_ctk._posterior.cost import forwards_by_rows
from keras_ctk._posterior.covariance import Covariance
from keras_ctk._posterior.noise.model import Noise
from keras_ctk._prediction.predictor import Moments, Request

_MOST_BYTES = 2**27
"""Larger batches are slower, since they outgrow the processor's caches."""
_WIDE = 3.0


def is_faster_by_rows(linear: Linearisation, covariance: Covariance) -> bool:
    """Returns `LinearisedPredictor.by_rows` for this covariance."""
    count = covariance.num_samples
    return (
        bool(count) and forwards_by_rows(linear, count) < math.inf and linear.products.has("rows")
    )


@dataclass(frozen=True, eq=False)
class LinearisedPredictor:
    """The Gaussian over the outputs that a Gaussian over the perturbation c gives.

    Attributes:
        mean: μ, as (1, P), if the mean is shifted.
        difference_step: If it is not 0, requests that need not be exact get each sample's Jc by a
            forward difference with this step.
        by_rows: Whether the samples are multiplied by all of J, which for few outputs is fastest.
    """

    linear: Linearisation
    likelihoods: Sequence[Likelihood]
    covariance: Covariance
    mean: Tensor | None
    calibrations: list[Calibration]
    noises: list[Noise]
    memory_budget: float
    difference_step: float = 0.0
    by_rows: bool = False

    has_joint_roots = True

    def __post_init__(self) -> None:
        self._checked_products(Request(exact=False))

    @property
    def signature(self) -> Signature:
        return self.linear.signature

    @property
    def network(self) -> Network:
        return self.linear.network

    @property
    def correlations(self) -> list[Array | None]:
        return [noise.correlation for noise in self.noises]

    @property
    def root_width(self) -> int:
        return self.covariance.num_samples or self.linear.size

    @property
    def takes_derivatives(self) -> bool:
        return not set(self.linear.network.indices) <= self.linear.structure.last_layers()

    @property
    def gives_draws(self) -> bool:
        return bool(self.covariance.num_samples) and any(e.many_classes for e in self.likelihoods)

    @functools.cached_property
    def arrays(self) -> dict[str, Tensor]:
        """The tensors of the posterior itself, without the network's weights."""
        more = {f"noise {n}": each.varying for n, each in enumerate(self.noises)}
        more["mean"] = self.mean
        with tf.init_scope():  # They outlive any trace that is the first to read them.
            return self.covariance.tensors() | {k: v for k, v in more.items() if v is not None}

    def description(self) -> tuple[str, int, int]:
        size = sum(t.shape.num_elements() * t.dtype.size for t in tf.nest.flatten(self.arrays))
        return self.covariance.name, self.covariance.num_samples, size

    def tensors(self) -> Nest:
        return self.linear.point, self.arrays

    def moments(self, x: Nest, tensors: Nest, request: Request) -> list[Moments]:
        (point, arrays), linear, covariance = tensors, self.linear, self.covariance
        inputs, x = x, linear.features(point, x)
        linear = linear.by_rows() if self.by_rows else linear
        if request.hidden or any(noise.varying for noise in self.noises):
            # The tokens may lie inside the frozen prefix, which the graph then shares.
            given = inputs if request.hidden and has_tokens(linear.structure) else x
            forward, (hidden, tokens) = linear.traces.last_hidden(point.values, given)
        else:
            forward, hidden, tokens = linear.forward(point, x), [()] * len(self.noises), ()
        means = forward.outputs
        if "mean" in arrays:
            shifts = linear.jvp(point, x, arrays["mean"])
            means = [mean + shift[0] for mean, shift in zip(means, shifts, strict=True)]
        linear = linear.by_differences(self._step_for(request))
        if self.gives_draws:
            roots = self._draws(linear.one_jvp(point, x, arrays["samples"]), means)
        else:
            root_of = covariance.tuning_root if request.for_tuning else covariance.output_root
            roots = root_of(linear, point, arrays, x)
        factors = [
            arrays[f"noise {n}"].factors(features) if f"noise {n}" in arrays else ()
            for n, features in enumerate(hidden)
        ]
        heads = zip(means, roots, forward.masks, factors, hidden, forward.native, strict=True)
        return [Moments(*head)._replace(tokens=tokens) for head in heads]

    def _draws(self, one: Callable[[Tensor], list[Tensor]], means: list[Tensor]) -> list[Tensor]:
        """Returns `Draws` for the heads with many classes, and roots for any others."""

        def of_head(n: int) -> Tensor:
            draws = Draws(self.root_width, lambda i: tf.ensure_shape(one(i)[n], means[n].shape))
            return draws if self.likelihoods[n].many_classes else as_root(draws, means[n])

        return list(map(of_head, range(len(means))))

    def compile(self, function: Callable[..., Nest], request: Request, key: Hashable) -> Step:
        key = key, self._step_for(request), self.by_rows, self.covariance.output_root
        uses = self._checked_products(request)
        return product_step(self.linear, function, *uses, key=key, inputs_only=True)

    def batch_size(self, x: Nest, request: Request, caller_bytes: float, max_size: int) -> int:
        sizer = BatchSizer(self.linear, self.memory_budget, max_size, example_size(x))
        room, vectors = self.memory_budget / 8, 0
        if self.by_rows:
            outputs = self.signature.output_size(x)
            max_size = max(sizer.for_gradients("rows") // outputs, 1)
            return batch_size_within(room, caller_bytes, max_size)
        if self.gives_draws:
            vectors = 1
        elif not self._step_for(request):  # Differences take one sample at a time.
            vectors = self.covariance.num_samples or self.signature.output_size(x)
            room = min(room, _MOST_BYTES)
        return batch_size_within(room, caller_bytes, sizer.for_products(vectors))

    @property
    def widening(self) -> float:
        """The factor that makes α a few times the weights' own size."""
        linear = self.linear
        weights = linear.network.flatten(linear.network.chosen(linear.point.values))
        size = 1.0 if linear.space == "connectivity" else float(tf.norm(weights)) / linear.size**0.5
        return float(_WIDE * size / self.covariance.prior_scale)

    def wide_scales(self, root_width: int) -> Array:
        covariance, factor = self.covariance, self.widening
        if covariance.root_scales(root_width) is None:
            return np.asarray(factor)
        return np.asarray(covariance.rescaled(factor, 1).root_scales(root_width))

    def _step_for(self, request: Request) -> float:
        return 0.0 if request.exact else self.difference_step

    def _checked_products(self, request: Request) -> list[str]:
        """Returns the products that a request uses, after running any self-checks still due."""
        root = "jvp" if self.covariance.num_samples else self.linear.dense_uses
        uses = set() if self._step_for(request) else {root}
        uses |= set() if self.mean is None else {"jvp"}
        uses = {"rows"} if self.by_rows else uses
        checks = map(self.linear.products.route, sorted(uses))
        if tf.executing_eagerly() or uses <= set(self.linear.products.passed()):
            list(checks)
        else:  # A new thread is outside the user's graph. `tf.init_scope` is too, but stops tapes.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(list, checks).result()
        return sorted(uses)
