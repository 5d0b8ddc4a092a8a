"""The rows that a head learns from: the network's features, beside what the posterior gives.

A few samples for each of many inputs teach more than many samples for each of a few. So the inputs
are split into groups, and each group gets samples of its own.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Nest, Tensor
from keras_ctk._data.batch import Batch, Reservoir, example_size, join, rebatch
from keras_ctk._data.fingerprint import hashes
from keras_ctk._data.monitor import Monitor
from keras_ctk._data.run import SMALL_WORK, Feed, each
from keras_ctk._distillation.far_inputs import far_inputs
from keras_ctk._distillation.features import with_features
from keras_ctk._distillation.head import Targets, is_centred
from keras_ctk._jacobian.steps import plain_step
from keras_ctk._likelihoods.base import Calibration, Likelihood
from keras_ctk._likelihoods.classes import narrow_root
from keras_ctk._likelihoods.many_classes import as_root
from keras_ctk._network.heads import Head
from keras_ctk._network.signature import Signature
from keras_ctk._posterior.linearised import LinearisedPredictor
from keras_ctk._prediction.ensemble import Ensemble
from keras_ctk._prediction.predictor import Moments
from keras_ctk._prediction.summaries import Summary

MIN_INPUTS = 20
_MAX_INPUTS, _MIN_FAR, _MAX_HELD_OUT = 2048, 1536, 128
_MIN_FAR_IF_EXACT = 8192
"""For a regression, whose exact variances are cheap and change fast away from the data."""
_POSITIONS = 32
_SAMPLES, _MOST_GROUPS, _JUDGING_GROUPS = 8, 32, 4
_MOST_DRAWN_NUMBERS = 2**29
_FEW_MULTIPLICATIONS = 5e5
"""A network with fewer can afford twice the inputs."""
_WIDEST_ROOT, _USUAL_FEATURES = 64, 1024


class Rows(NamedTuple):
    """One head's rows. In each batch, `x` is `Features` and `y` is `Targets`.

    `extra` holds the network's output, and whether the input is an altered copy.

    Attributes:
        training: The rows to fit the head to.
        held_out: Those of other inputs. Their roots have the samples of several groups.
    """

    training: Batch
    held_out: Batch


class _Gaussian(NamedTuple):
    mean: Tensor
    root: Tensor


@dataclass(frozen=True)
class _Untuned(Summary[_Gaussian]):
    """The posterior's Gaussian before any calibration."""

    def __call__(
        self, moments: Moments, head: Head, likelihood: Likelihood, calibration: Calibration
    ) -> _Gaussian:
        root = as_root(moments.root, moments.mean)
        if is_centred(likelihood):
            root -= tf.reduce_mean(root, -2, keepdims=True)
        root = narrow_root(root) if root.shape[-1] > _WIDEST_ROOT else root
        return _Gaussian(moments.mean, tf.cast(root, tf.float32))


def sample_inputs(
    batches: Iterable[Batch],
    validation: Iterable[Batch] | None,
    posterior: LinearisedPredictor,
    rng: np.random.Generator,
) -> tuple[list[Batch], list[Batch]]:
    """Reads the inputs once. Returns a random sample to fit to, and others to judge the fit on.

    Validation inputs judge it better than training inputs, on which a network is too confident.
    """
    signature, flow = posterior.signature, posterior.signature.structure.flow
    positions = min(_drawn_positions(signature))
    most = _MAX_INPUTS * (1 if flow.loops or flow.multiplications > _FEW_MULTIPLICATIONS else 2)
    wanted = min(most // min(positions, 8), _affordable_inputs(posterior) // 2)
    kept = _random_sample(batches, wanted, rng)
    if (count := sum(batch.size for batch in kept)) < MIN_INPUTS:
        raise ValueError(
            f"`distill` needs at least {MIN_INPUTS} inputs, and got {count}. Pass the training "
            "inputs, or a few thousand like those to come."
        )
    judged = min(int(_MAX_HELD_OUT / positions**0.5), wanted // 5)
    held = _without(_random_sample(validation or (), judged, rng), kept)
    if sum(batch.size for batch in held) >= min(MIN_INPUTS, judged):
        return kept, held
    ends = np.cumsum([batch.size for batch in kept])[:-1]
    is_held = np.split(rng.permutation(count) < min(count // 5, judged), ends)
    pairs = list(zip(kept, is_held, strict=True))
    return [batch.take(~rows) for batch, rows in pairs], [batch.take(rows) for batch, rows in pairs]


def _random_sample(batches: Iterable[Batch], count: int, rng: np.random.Generator) -> list[Batch]:
    """Returns up to `count` inputs, in one batch for each shape."""
    reservoir = Reservoir(count)
    for batch in batches:
        reservoir.offer(Batch(batch.x), 1 - rng.random(batch.size))
    return list(rebatch(sorted(reservoir.batches(), key=lambda batch: batch.layout), count))


def _without(batches: list[Batch], others: list[Batch]) -> list[Batch]:
    known = np.concatenate([hashes(batch.x) for batch in others if batch.size])
    return [batch.take(~np.isin(hashes(batch.x), known)) for batch in batches if batch.size]


def _drawn_positions(signature: Signature) -> list[int]:
    shapes = zip(signature.heads, signature.output_shapes(signature.probe), strict=True)
    return [min(math.prod(shape) // head.width, _POSITIONS) for head, shape in shapes]


def _affordable_inputs(posterior: LinearisedPredictor) -> int:
    """Returns how many inputs and copies the memory budget has room for, with their rows."""
    signature, size = posterior.signature, 16 * example_size(posterior.signature.probe)
    for head, positions in zip(signature.heads, _drawn_positions(signature), strict=True):
        columns = _SAMPLES if posterior.covariance.num_samples else max(head.width, _WIDEST_ROOT)
        size += 16 * positions * (head.width * (columns + 4) + _USUAL_FEATURES)
    budget = max(posterior.memory_budget, SMALL_WORK)
    remedy = "Use shorter or smaller inputs, or a method with samples"
    arguments.within_budget("Distilling", 4 * MIN_INPUTS * size, budget, remedy)
    return int(budget / 2 / size)


def sample_rows(
    near: list[Batch],
    held: list[Batch],
    posterior: LinearisedPredictor,
    batch_size: int,
    rng: np.random.Generator,
    monitor: Monitor,
) -> list[Rows]:
    """Runs the network and the posterior on the inputs, and on altered copies of them."""
    runner, signature = _Runner(posterior, batch_size, rng), posterior.signature
    count = sum(batch.size for batch in near)
    regresses = not all(likelihood.classifies for likelihood in posterior.likelihoods)
    wanted = _MIN_FAR_IF_EXACT if regresses and not posterior.covariance.num_samples else _MIN_FAR
    copies = math.ceil(wanted / count / min(_drawn_positions(signature)))
    copies = max(min(copies, _affordable_inputs(posterior) // count - 1), 1)
    training = [
        *runner.read(near, 0),
        *(rows for _ in range(copies) for rows in runner.read(near, 1)),
    ]
    held_out = [*runner.read(held, 0), *runner.read(held, 1)]
    affordable = _MOST_DRAWN_NUMBERS // _SAMPLES // posterior.network.size
    groups = np.clip(
        affordable * bool(posterior.covariance.num_samples), _JUDGING_GROUPS, _MOST_GROUPS
    )
    monitor.begin_phase("Sampling the posterior", groups)
    # The groups take the inputs in turn. Joining them first makes few and full batches.
    training = list(rebatch(sorted(training, key=lambda batch: batch.layout), 2**31))
    learnt: list[list[Batch]] = []
    judged = []
    for group, covariance in zip(
        range(groups), posterior.covariance.redrawn(_SAMPLES, rng), strict=False
    ):
        teacher = Ensemble(replace(posterior, covariance=covariance))
        learnt += runner.with_targets(
            teacher, (b.take(slice(group, None, groups)) for b in training)
        )
        if group < (_JUDGING_GROUPS if covariance.num_samples else 1):
            judged.append(list(runner.with_targets(teacher, held_out)))
        monitor.on_progress(1.0)
    found = []
    for n in range(len(posterior.likelihoods)):
        first, *others = (join([heads[n] for heads in group]) for group in judged)
        root = np.concatenate([rows.y.root for rows in (first, *others)], -1) / len(judged) ** 0.5
        rows = join([heads[n] for heads in learnt]), first._replace(y=first.y._replace(root=root))
        found.append(Rows(*rows))
        if not (found[n].training.size and found[n].held_out.size):
            raise ValueError(
                "The model masks nearly all of an output. Pass inputs that are not empty."
            )
    return found


class _Runner:
    """Runs the network and the posterior, and keeps a few positions of each input."""

    def __init__(self, posterior: LinearisedPredictor, size: int, rng: np.random.Generator) -> None:
        network, likelihoods = posterior.network, posterior.likelihoods

        def step(feed: Feed, values: list[Tensor]) -> Nest:
            forward, _, features = with_features(network, likelihoods, values, feed.x)
            return list(zip(features, forward.outputs, forward.masks, strict=True))

        self._posterior, self._size, self._rng = posterior, size, rng
        self._step = plain_step(
            posterior.linear, step, ("features", *likelihoods), inputs_only=True
        )

    def read(self, batches: list[Batch], far: int) -> Iterator[Batch]:
        """Yields the inputs, with each head's drawn positions and what the network gives there.

        A model may fail on altered inputs. They are then only swapped, or at last left out. So are
        copies that equal a real input.
        """
        for batch in (b for b in batches if b.size):
            if not far:
                yield self._read(batch, False)
            for only_swaps in (False, True) if far else ():
                [copies] = _without([Batch(far_inputs(batch.x, self._rng, only_swaps))], [batch])
                with contextlib.suppress(ValueError, tf.errors.InvalidArgumentError):
                    yield from [self._read(copies, True)] if copies.size else []
                    break

    def _read(self, batch: Batch, is_far: bool) -> Batch:
        posterior, pieces = self._posterior, []
        size = posterior.batch_size(batch.x, _Untuned().request(), 0, self._size)
        try:
            for piece, heads in each(self._step, [batch], size, posterior.signature.values):
                extra = [self._at_drawn_positions(*head) for head in heads]
                pieces.append(Batch(piece.x, weight=np.full(piece.size, is_far), extra=extra))
        except tf.errors.OpError:
            posterior.signature.check_callable(batch.x)
            raise
        found = join(pieces)
        leaves = (leaf.reshape(batch.size, -1) for leaf in tf.nest.flatten(found.extra))
        is_finite = np.all([np.isfinite(leaf).all(1) for leaf in leaves], 0)
        return found.take(is_finite) if is_far else found

    def _at_drawn_positions(self, features: Nest, f: Tensor, mask: Tensor) -> Nest:
        order = np.argsort(-mask[..., 0] - self._rng.random(mask.shape[:2]) / 2, 1)
        places = order[:, :_POSITIONS, None]
        drawn = tf.nest.map_structure(
            lambda a: np.take_along_axis(a, places * (a.shape[1] > 1), 1), (features, f, mask)
        )
        return places, *drawn

    def with_targets(
        self, teacher: Ensemble[LinearisedPredictor], batches: Iterable[Batch]
    ) -> Iterator[list[Batch]]:
        """Yields, for each piece of the batches, each head's rows."""
        given = (batch for batch in batches if batch.size)
        for batch, [gaussians] in teacher.stream(_Untuned(), given, self._size, exact=False):
            heads = []
            for (places, features, f, mask), (mean, root) in zip(
                batch.extra, gaussians, strict=True
            ):
                examples, counts = np.arange(batch.size)[:, None], mask[..., 0] > 0
                mean, root = (array[examples, places[..., 0]][counts] for array in (mean, root))
                rows = tf.nest.map_structure(lambda a, c=counts: a[c][:, None], (features, f))
                is_far = np.broadcast_to(batch.weight[:, None], counts.shape)[counts]
                heads.append(Batch(rows[0], Targets(mean - f[counts], root), (), (rows[1], is_far)))
            yield heads
