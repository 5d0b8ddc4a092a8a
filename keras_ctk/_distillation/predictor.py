"""A network and its heads as a `Predictor`, which takes one forward pass and no derivative."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from keras_ctk._base.devices import has_gpu, usable
from keras_ctk._base.types import Array, JitCompile, Nest
from keras_ctk._data.batch import example_size
from keras_ctk._data.replicas import Replicas
from keras_ctk._data.run import Feed, batch_size_within
from keras_ctk._data.step import Compiled, Step
from keras_ctk._distillation.features import with_features
from keras_ctk._distillation.fidelity import Fidelity
from keras_ctk._distillation.head import Head
from keras_ctk._jacobian.products import Traces
from keras_ctk._likelihoods.base import Calibration, Likelihood
from keras_ctk._network.network import Network
from keras_ctk._network.signature import Signature
from keras_ctk._posterior.fitted import Fitted
from keras_ctk._posterior.noise.model import Noise
from keras_ctk._prediction.ensemble import Ensemble
from keras_ctk._prediction.predictor import Moments, Request


@dataclass(frozen=True, eq=False)
class DistilledPredictor:
    """Its roots describe each position alone, and not how two of them vary together.

    Attributes:
        traces: The network, and the cache of what has been traced for it.
        widening: The factor on a root that gives the wide posterior of `familiarity`.
    """

    signature: Signature
    traces: Traces
    likelihoods: Sequence[Likelihood]
    heads: Sequence[Head]
    calibrations: list[Calibration]
    noises: list[Noise]
    widening: float
    memory_budget: float
    jit_compile: JitCompile
    replicas: Replicas | None

    takes_derivatives = False
    has_joint_roots = False
    gives_draws = False

    @property
    def network(self) -> Network:
        return self.traces.network

    @property
    def correlations(self) -> list[Array | None]:
        return [noise.correlation for noise in self.noises]

    @property
    def root_width(self) -> int:
        return max(head.correlation_root.shape[1] for head in self.heads)

    def description(self) -> tuple[str, int, int]:
        own = tf.nest.flatten(self.tensors()[1:])
        return "distilled", 0, sum(each.shape.num_elements() * each.dtype.size for each in own)

    def tensors(self) -> Nest:
        return self.signature.values, list(self.heads), [each.varying or () for each in self.noises]

    def moments(self, x: Nest, tensors: Nest, request: Request) -> list[Moments]:
        values, heads, noises = tensors
        forward, (hidden, tokens), features = with_features(
            self.network, self.likelihoods, values, x
        )
        found = []
        for n, (head, varying) in enumerate(zip(heads, noises, strict=True)):
            mean, root = head(features[n], forward.outputs[n])
            factor = varying.factors(hidden[n]) if varying else ()
            mask, native = forward.masks[n], forward.native[n]
            found.append(Moments(mean, root, mask, factor, hidden[n], native, tokens))
        return found

    def compile(self, function: Callable[..., Nest], request: Request, key: Hashable) -> Step:
        def refuse_bad_inputs(error: Exception, feed: Feed) -> None:
            self.signature.check_callable(feed.x)

        # On a CPU, one forward pass is over before XLA would have compiled it.
        mode = usable(self.jit_compile) if self.jit_compile is True or has_gpu() else False
        shared = self.traces.steps.setdefault(("distilled", key), Compiled())
        return Step(function, mode, shared, self.replicas, refuse_bad_inputs, inputs_only=True)

    def batch_size(self, x: Nest, request: Request, caller_bytes: float, max_size: int) -> int:
        structure = self.signature.structure
        activations = structure.flow.activations * structure.growth(example_size(x))
        needed = caller_bytes + 2 * activations * self.signature.dtype.size
        return batch_size_within(self.memory_budget / 8, needed, max_size)

    def wide_scales(self, root_width: int) -> Array:
        return np.asarray(self.widening)


@dataclass(frozen=True, eq=False)
class Distillation(Fitted):
    """The state of a `Distilled`."""

    ensemble: Ensemble[DistilledPredictor]
    fidelity: Fidelity = field(kw_only=True)

    @property
    def predictor(self) -> DistilledPredictor:
        return self.ensemble.members[0]
