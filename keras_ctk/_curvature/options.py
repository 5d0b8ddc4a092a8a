"""From a model, data and the arguments that all entry points share, to a `Curvature`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import JitCompile
from keras_ctk._curvature.ggn import Curvature, Settings, SolverOptions
from keras_ctk._data.batch import absent, rebatch
from keras_ctk._data.examples import Examples, open_examples
from keras_ctk._data.monitor import Monitor
from keras_ctk._data.run import DEFAULT_BATCH_SIZE, SMALL_WORK
from keras_ctk._jacobian.batch_sizer import BatchSizer
from keras_ctk._jacobian.cache import structure_of
from keras_ctk._jacobian.checks import CHECK_BYTES
from keras_ctk._jacobian.linearisation import Linearisation, Space
from keras_ctk._labelling import (
    Labeller,
    compiled_losses,
    counted_labels,
    for_each_head,
)
from keras_ctk._likelihoods import choice
from keras_ctk._likelihoods.base import Likelihood
from keras_ctk._network.model_structure import expected_shards, plain_outputs
from keras_ctk._network.network import Reading
from keras_ctk._network.subset import Subset, check_subset
from keras_ctk._network.suitability import check_model


@dataclass(frozen=True, kw_only=True)
class CurvatureOptions(SolverOptions):
    """The arguments that say which curvature is meant. `ConnectivityLaplace` describes them."""

    noise_rules: ClassVar[tuple[str, ...]] = ("auto",)

    likelihood: Any = "auto"
    noise_scale: Any = "auto"
    subset: Subset = None
    outputs: str = "auto"
    jit_compile: JitCompile = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        tf.nest.map_structure(choice.check_argument, self.likelihood)
        for scale in tf.nest.flatten(self.noise_scale):
            arguments.scale("noise_scale", scale, self.noise_rules)
        arguments.shared_options(self.outputs, self.seed, self.jit_compile, self.memory_budget)
        check_subset(self.subset)

    def linearise(
        self,
        model: keras.Model,
        examples: Examples,
        space: Space,
        compiled: keras.Model | None = None,
        wrapper: keras.Model | None = None,
        monitor: Monitor | None = None,
        check: bool = True,
        known: Sequence[Likelihood] = (),
    ) -> tuple[Linearisation, list[Likelihood]]:
        """Choose the likelihoods, and linearise the model where they read it.

        Args:
            compiled: The model that holds the loss, if that is another.
            wrapper: The one that is being fitted.
            check: False leaves the self-checks and the loss's masks for later.
            known: The likelihoods, if they are not to be chosen.
        """
        monitor, probe = monitor or Monitor(), examples.probe
        monitor.begin_phase("Checking the model")
        structure = structure_of(model, probe.x)
        heads, losses = (
            structure.heads,
            compiled_losses(model if compiled is None else compiled, structure.heads),
        )
        given = for_each_head("likelihood", self.likelihood, heads, shared=True)
        labels = [None] * len(heads) if absent(probe.y) else counted_labels(probe, heads)
        choose = partial(choice.choose_likelihood, outputs=self.outputs)
        likelihoods = list(known or map(choose, heads, given, losses, labels))
        outputs = sum(math.prod(head.shape) for head in heads)
        arguments.within_budget(
            f"Checking a model with {outputs:,} outputs for each example",
            CHECK_BYTES * outputs,
            max(self.memory_budget, SMALL_WORK),
            "Use shorter or smaller inputs",
        )
        likelihoods = [
            each.sized_for(outputs, structure.flow.multiplications).for_width(head.width)
            for each, head in zip(likelihoods, heads, strict=True)
        ]
        if any(each.domain for each in likelihoods):
            found = plain_outputs(structure.pure, structure.pure.snapshot(), probe.x)
            triples = zip(likelihoods, heads, found, strict=True)
            likelihoods = [e.for_outputs(head.name, f, head.width) for e, head, f in triples]
        monitor.on_progress(0.3)
        linear = Linearisation(
            structure,
            probe.x,
            subset=self.subset,
            readings=[
                Reading(self.outputs == "logits" or each.reads_logits, each.coordinates)
                for each in likelihoods
            ],
            space=space,
            jit_compile=self.jit_compile,
            wrapper=wrapper,
            trusted=None if check else {},
        )
        monitor.on_progress(0.95)
        if not check:
            return linear, likelihoods
        linear.warn_if_flat()
        size = BatchSizer(
            linear, self.memory_budget, DEFAULT_BATCH_SIZE, examples.largest
        ).for_products()
        for n, head in enumerate(() if absent(probe.y) else heads):
            batches = (
                (counted_labels(batch, heads)[n], linear.signature.output_shapes(batch.x)[n])
                for batch in rebatch(examples, size)
            )
            likelihoods[n] = choice.with_masked_labels(likelihoods[n], head, losses[n], batches)
        return linear, likelihoods

    def settings(
        self, linear: Linearisation, likelihoods: Sequence[Likelihood], batch_size: int | None
    ) -> Settings:
        given = for_each_head("noise_scale", self.noise_scale, linear.structure.heads, shared=True)
        noisy = [likelihood.has_noise for likelihood in likelihoods]
        if not any(noisy) and set(given) != {"auto"}:
            raise ValueError(
                f"`noise_scale` is set, and the {likelihoods[0].name} likelihood has no noise "
                'scale. Leave it out, or use `likelihood="one_hot"` or `"gaussian"`.'
            )
        rules = tuple(scale if isinstance(scale, str) else None for scale in given)
        pairs = zip(likelihoods, rules, strict=True)
        if "varying" in rules and not any(e.additive and rule == "varying" for e, rule in pairs):
            raise ValueError(
                '`noise_scale="varying"` is for outputs with the likelihood "gaussian" or '
                '"student_t". Leave it out.'
            )
        noise = np.where(noisy, [np.nan if isinstance(e, str) else e for e in given], 1.0)
        solver = {each.name: getattr(self, each.name) for each in fields(SolverOptions)}
        return Settings(noise=noise, noise_rules=rules, given_batch_size=batch_size, **solver)


def open_curvature(
    model: keras.Model,
    x: Any,
    y: Any,
    space: Space,
    unlabelled: str | None,
    compiled: keras.Model | None = None,
    /,
    *,
    sample_weight: Any = None,
    batch_size: int | None = None,
    steps: int | None = None,
    **given: Any,
) -> Curvature:
    """An "auto" σ is 1. `unlabelled` is the error for data without labels, if it needs them."""
    options = CurvatureOptions(num_samples=1, rank=1, rtol=1.0, max_iterations=1, **given)
    check_model(model)
    examples = open_examples((x, y, sample_weight), expected_shards(model), steps, batch_size)
    if unlabelled and absent(examples.probe.y):
        raise ValueError(unlabelled)
    linear, likelihoods = options.linearise(model, examples, space, compiled)
    if shaped := [each.name for each in likelihoods if each.has_shape]:
        raise ValueError(
            f"The {shaped[0]} likelihood has a shape that only a posterior's `fit` finds. Here, "
            'use `likelihood="gaussian"` or `"poisson"`.'
        )
    settings = options.settings(linear, likelihoods, batch_size)
    settings = replace(settings, noise=np.nan_to_num(settings.noise, nan=1.0))
    labeller = Labeller(linear.signature, likelihoods, optional=True)
    return Curvature(linear, labeller, examples, settings).with_features()
