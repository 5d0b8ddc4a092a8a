"""The generalised Gauss-Newton matrix G = Σ w·JᵀHJ/σ², as passes over the data."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments, seeds
from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._data.backup import Backup
from keras_ctk._data.batch import Batch, example_size, rebatch
from keras_ctk._data.examples import Examples
from keras_ctk._data.monitor import Monitor
from keras_ctk._data.recording import Recording
from keras_ctk._data.run import DEFAULT_BATCH_SIZE, Feed, each, total
from keras_ctk._data.seen import Seen, example_hashes
from keras_ctk._data.step import Step
from keras_ctk._jacobian.batch_sizer import BatchSizer
from keras_ctk._jacobian.linearisation import Linearisation
from keras_ctk._jacobian.routes import Point
from keras_ctk._jacobian.steps import plain_step, product_step
from keras_ctk._labelling import Labeller
from keras_ctk._likelihoods.base import Likelihood, domains
from keras_ctk._network.network import ALTERED, Forward

USUAL_PASSES = 20
"""Of an iterative solver."""
Selection = Callable[[Iterable[Batch]], Iterable[Batch]]


@dataclass(frozen=True, kw_only=True)
class SolverOptions:
    """The arguments that limit and seed a computation. `ConnectivityLaplace` describes them."""

    num_samples: int = 32
    rtol: float = 0.05
    max_iterations: int = 100
    rank: int = 2000
    memory_budget: float = arguments.DEFAULT_MEMORY_BUDGET
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("num_samples", "max_iterations", "rank"):
            arguments.whole(name, getattr(self, name))
        arguments.positive("rtol", self.rtol)


@dataclass(frozen=True, kw_only=True)
class Settings(SolverOptions):
    """Those options, with what follows from the other arguments for one model and data set.

    Attributes:
        noise: σ for each head, or NaN where a rule is to find it.
        noise_rules: The name of that rule for each head, or None where σ is given.
        given_batch_size: The caller's `batch_size`.
    """

    noise: Array
    noise_rules: tuple[str | None, ...] = ()
    given_batch_size: int | None = None

    @property
    def batch_size(self) -> int:
        return self.given_batch_size or DEFAULT_BATCH_SIZE


class Totals(NamedTuple):
    """Sums over the data, with one entry for each head."""

    rows: Array
    """The number of outputs with a positive weight."""
    labels: Array
    """NK: the outputs, counted by their weights."""
    loss: Array
    """The negative log-likelihood at σ = 1; for a squared loss, half the RSS."""


class Term(NamedTuple):
    """One head's share of a batch."""

    likelihood: Likelihood
    f: Tensor
    y: Tensor
    precision: Tensor
    """w/σ², zero for padding and masks: (B, T, 1)."""

    def weighted(self, terms: Tensor) -> Tensor:
        """Under a weight of 0 the label is made up, so its term may be NaN."""
        return tf.math.multiply_no_nan(terms, self.precision)

    def root(self, z: Tensor) -> Tensor:
        return tf.sqrt(self.precision) * self.likelihood.root(self.f, z)

    def root_transposed(self, v: Tensor) -> Tensor:
        return tf.sqrt(self.precision) * self.likelihood.root_transposed(self.f, v)


@dataclass(frozen=True, eq=False)
class Curvature:
    """G for one data set, linear map and likelihood. `noise` always holds σ for each head.

    Attributes:
        features: After `with_features`, this process's examples with the frozen prefix's features
            for inputs.
        backup: Where the results of passes are kept, so that an interrupted fit can resume.
        totals: Empty, except in the result of `with_totals`.
        scale: How many examples each one stands for, if `examples` is a sample of the data. It
            applies to the totals' labels and loss and to the Kronecker factors, and nothing else.
    """

    linear: Linearisation
    labeller: Labeller
    examples: Examples
    settings: Settings
    monitor: Monitor = field(default_factory=Monitor)
    features: Recording | None = None
    totals: Totals = field(default_factory=lambda: Totals(*np.zeros((3, 0))))
    scale: float = 1.0
    backup: Backup = field(default_factory=Backup)

    def with_features(self) -> Self:
        """Runs the frozen prefix on all the examples once, if the network has one."""
        linear, examples = self.linear, self.examples
        if not (examples.uniform and linear.has_features(examples.probe.x)):
            return self
        step = plain_step(linear, lambda feed, point: linear.features(point, feed.x), "features")
        size = min(self.sizer.for_products(), 64)
        self.monitor.begin_phase("Running the frozen layers")
        results = each(examples.local(step), examples.own(), size, linear.point)
        found = self.monitor.track(results, examples.own_count)
        batches = (batch._replace(x=x) for batch, x in found)
        return replace(self, features=examples.workers.on_each(lambda: Recording(batches)))

    def seen(self, examples: Examples | None = None) -> Seen:
        """Returns the record of its own examples, or of others. It refuses bad labels."""
        examples = examples or self.examples
        batches = map(self.labeller, rebatch(examples.own(), self.sizer.for_products()))
        return Seen.of(examples.workers.merged(map(example_hashes, batches)))

    @property
    def likelihoods(self) -> Sequence[Likelihood]:
        return self.labeller.likelihoods

    @property
    def num_outputs(self) -> int:
        """How many numbers the model gives for one example."""
        return self.linear.signature.output_size(self.examples.probe.x)

    @property
    def sizer(self) -> BatchSizer:
        limits = self.settings.memory_budget, self.settings.batch_size, self.examples.largest
        return BatchSizer(self.linear, *limits, from_features=bool(self.features))

    @property
    def batch_size(self) -> int:
        """The batch size for products with `settings.num_samples` vectors."""
        return self.sizer.for_products(self.settings.num_samples)

    def lengthened(self, size: int, rows: bool = False) -> int:
        """Returns the batch size for a pass that draws nothing, unless the caller has set one."""
        if self.settings.given_batch_size or not self.examples.uniform:
            return size
        return self.sizer.lengthened(size, example_size(self.examples.probe), rows)

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """One pass over the labelled data, with features for inputs where the network has them."""
        return self.examples.workers.merged(self.own_batches(size))

    def own_batches(self, size: int | None = None) -> Iterator[Batch]:
        """Returns the part of `batches` that this process has."""
        source = self.features() if self.features else self.examples.own()
        labelled = map(self.labeller, rebatch(source, size or self.batch_size))
        yield from self.monitor.track(labelled, self.examples.own_count)
        self.monitor.on_pass()

    def step(self, function: Callable[..., Nest], *uses: str, key: Hashable) -> Step:
        """Returns a `product_step` whose key also holds the likelihoods."""
        return product_step(self.linear, function, *uses, key=(key, *self.likelihoods))

    def plain_step(self, function: Callable[..., Nest], key: Hashable) -> Step:
        return plain_step(self.linear, function, (key, *self.likelihoods))

    def sum(self, step: Step, *args: Tensor, rng: np.random.Generator | None = None) -> Tensor:
        """One pass of a step that takes `(feed, point, *args)`."""
        return self.total(step, self.own_batches(), self.batch_size, *args, rng=rng)

    def total(
        self,
        step: Step,
        own: Iterable[Batch],
        size: int,
        *args: Tensor,
        rng: np.random.Generator | None = None,
    ) -> Nest:
        """Returns the sum of such a step over each worker's `own` batches, `size` at a time."""
        workers, step = self.examples.workers, self.examples.local(step)
        rng = rng and workers.own_generator(rng)
        return workers.summed(lambda: total(step, own, size, self.linear.point, *args, rng=rng))

    def terms(self, feed: Feed, point: Point, noise: Tensor) -> list[Term]:
        """Inside a step: the outputs, labels and precisions of each head."""
        return self.terms_of(self.linear.forward(point, feed.x), feed, noise)

    def terms_of(self, forward: Forward, feed: Feed, noise: Tensor) -> list[Term]:
        dtype = self.linear.dtype
        real = tf.cast(feed.real, dtype)[:, None, None]
        scales = tf.unstack(tf.cast(noise**-2.0, dtype), len(self.likelihoods))
        weights = zip(feed.weight, forward.masks, scales, strict=True)
        precisions = [weight * mask * real * scale for weight, mask, scale in weights]
        labels = [tf.cast(y, dtype) for y in feed.y]
        return list(map(Term, self.likelihoods, forward.outputs, labels, precisions))

    def product(
        self, vectors: Tensor, noise: Array, select: Selection = iter
    ) -> tuple[Tensor, Array]:
        """G·vectors, and for each head the mean of vᵀGv over the vectors.

        G is summed over the examples that `select` yields from this worker's batches.
        """
        # A short last batch is padded, which would waste much of a pass over few examples.
        is_long = self.examples.count >= 8 * DEFAULT_BATCH_SIZE
        may_lengthen = is_long and not self.settings.given_batch_size
        size, group = self.sizer.for_curvature(len(vectors), may_lengthen)
        groups = tf.reshape(vectors, [-1, group, self.linear.size])
        step, batches = self._curvature_step, select(self.own_batches(size))
        product, forms = self.total(step, batches, size, noise, groups)
        return tf.cast(tf.reshape(product, vectors.shape), vectors.dtype), np.mean(forms, 0)

    def label_noise(self, count: int, heads: Array) -> tuple[Tensor, float]:
        """Draws of Jᵀ√w·Bz at σ = 1 from the heads marked True, and the mean of ‖z‖²."""
        self.monitor.begin_phase("Drawing label noise")
        rng = seeds.generator(self.settings.seed, "label noise", int(heads.argmax()))
        draws, squares = self.backup.kept(
            f"label noise {count} {heads.argmax()}",
            lambda: self.sum(self._noise_step, np.zeros(count), heads, rng=rng),
        )
        return tf.convert_to_tensor(draws), float(squares)

    @functools.cached_property
    def _curvature_step(self) -> Step:
        def step(feed: Feed, point: Point, noise: Tensor, groups: Tensor) -> Nest:
            linear, terms = self.linear, self.terms(feed, point, noise)

            def times(vectors: Tensor) -> tuple[Tensor, Tensor]:
                halves = list(map(Term.root_transposed, terms, linear.jvp(point, feed.x, vectors)))
                product = linear.vjp(point, feed.x, list(map(Term.root, terms, halves)))
                return product, tf.stack([_mean_square(half) for half in halves])

            if groups.shape[0] == 1:
                return [each[None] for each in times(groups[0])]
            dtypes = linear.dtype, tf.float64
            return tf.map_fn(times, groups, fn_output_signature=dtypes, parallel_iterations=1)

        return self.step(step, "jvp", "vjp", key="curvature")

    @functools.cached_property
    def _noise_step(self) -> Step:
        def step(feed: Feed, point: Point, slots: Tensor, heads: Tensor) -> tuple[Tensor, Tensor]:
            terms = self.terms(feed, point, tf.ones_like(heads, tf.float64))
            shapes = [tf.concat([tf.shape(slots), tf.shape(term.f)], 0) for term in terms]
            draws = [
                tf.ensure_shape(z, [None, *term.f.shape])
                * tf.cast((term.precision > 0) & heads[n], z.dtype)
                for n, (term, z) in enumerate(
                    zip(terms, seeds.normal_like(shapes, feed.seed, self.linear.dtype), strict=True)
                )
            ]
            pulled = self.linear.vjp(point, feed.x, list(map(Term.root, terms, draws)))
            return pulled, sum(map(_mean_square, draws))

        return self.step(step, "vjp", key="label noise")

    def summed(self) -> Totals:
        """Takes one pass to add up the labels and the loss."""

        def step(feed: Feed, point: Point, noise: Tensor) -> Tensor:
            sums = []
            terms = self.terms(feed, point, noise)
            for (likelihood, f, _, weight), y in zip(terms, feed.y, strict=True):
                f, y, weight = (tf.cast(tensor, tf.float64) for tensor in (f, y, weight))
                spread = tf.broadcast_to(weight, tf.shape(f))
                loss = Term(likelihood, f, y, weight).weighted(likelihood.loss(f, y))
                parts = tf.sign(spread), spread, loss + 0 * tf.reduce_sum(f, -1, keepdims=True)
                sums.append([tf.reduce_sum(part) for part in parts])
            return tf.transpose(sums)

        self.monitor.begin_phase("Checking the outputs")
        size = self.lengthened(self.sizer.for_products())
        given = self.own_batches(size), size, np.ones(len(self.likelihoods))
        sums = self.total(self.plain_step(step, "totals"), *given)
        rows, labels, loss = sums.numpy()
        return Totals(rows, self.scale * labels, self.scale * loss)

    def with_totals(self) -> Self:
        """Returns it with its `totals`, and refuses data that is unfit."""
        totals = Totals(*self.backup.kept("totals", self.summed))
        if not np.isfinite(totals.loss).all():
            raise ValueError(
                "The model's outputs are NaN or infinite on some examples. Check that the inputs "
                f"are scaled as they were in training. {domains(self.likelihoods)}{ALTERED}"
            )
        if not totals.labels.all():
            raise ValueError(
                "No label counts: for an output of the model, every one is masked, ignored or has "
                "weight 0. Give some a positive weight."
            )
        return replace(self, totals=totals)


def sign_probes(terms: list[Term], feed: Feed) -> list[Tensor]:
    """Rademacher noise in the shape of each head's outputs."""
    signs = seeds.signs_like([tf.shape(term.f) for term in terms], feed.seed, terms[0].f.dtype)
    return [tf.ensure_shape(z, term.f.shape) for z, term in zip(signs, terms, strict=True)]


def _mean_square(samples: Tensor) -> Tensor:
    squares = tf.cast(tf.reduce_sum(tf.square(samples), -1), tf.float64)
    return tf.reduce_mean(tf.reduce_sum(squares, [1, 2]))


def check_finite(values: Array | Tensor) -> None:
    if not np.isfinite(values).all():
        raise ValueError(
            "The model's gradient is NaN or infinite on some examples. Check that the inputs are "
            "scaled as they were in training, and look for a square root or logarithm of zero. "
            + ALTERED
        )
