"""Batch normalisation's statistics, computed anew for a model's present weights."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Nest, Tensor
from keras_ctk._data.batch import Batch
from keras_ctk._data.traced import Traced
from keras_ctk._network.call import PureModel, normalisers, replaced_call


class Statistics:
    """Of the layers that training updates. Frozen ones keep theirs, and dropout is off."""

    def __init__(self, model: keras.Model) -> None:
        self.layers = [each for each in normalisers(model) if each.trainable and each.momentum < 1]
        self._pure = PureModel(model)
        self._moments = Traced(self._trace, (0, 1))

    def recompute(self, batches: Iterable[Batch]) -> None:
        """Each batch is normalised by itself, as in training, and the batches are then pooled."""
        if not self.layers:
            return
        values, found, sizes = self._pure.snapshot(), collections.defaultdict(list), []
        for batch in batches:
            sizes.append(batch.size)
            for n, moments in self._moments(values, batch.x).items():
                found[n].append(np.array(moments, np.float64))
        for n, moments in found.items():
            mean, variance = np.average(moments, 0, sizes)
            between = np.average(np.square(np.array(moments)[:, 0] - mean), 0, sizes)
            self.layers[n].moving_mean.assign(mean)
            self.layers[n].moving_variance.assign(variance + between)

    def _trace(self, values: list[Tensor], x: Nest) -> dict[int, list[Tensor]]:
        """A moving average that starts at zero is a known multiple of the batch's statistic."""
        places = {id(variable): i for i, variable in enumerate(self._pure.variables)}
        own = [[places[id(e.moving_mean)], places[id(e.moving_variance)]] for e in self.layers]
        calls: collections.Counter[int] = collections.Counter()

        def in_training(n: int, call: Callable[..., Nest], *args: Any, **kwargs: Any) -> Nest:
            calls[n] += 1
            return call(*args, **{**kwargs, "training": True})

        def updates(forced: Iterable[int], start: list[Tensor]) -> dict[int, Tensor]:
            with contextlib.ExitStack() as stack:
                for n in forced:
                    call = functools.partial(in_training, n, self.layers[n].call)
                    stack.enter_context(replaced_call(self.layers[n], call))
                return self._pure(start, x).updates

        # A layer that the model always calls with `training=False` is as good as frozen.
        trained = self._pure(values, x, training=True).updates
        live = [n for n, pair in enumerate(own) if pair[0] in trained]
        zeroed = {i for n in live for i in own[n]}
        new = updates(live, [tf.zeros_like(v) if i in zeroed else v for i, v in enumerate(values)])
        return {
            n: [new[i] / (1 - self.layers[n].momentum ** count) for i in own[n]]
            for n, count in calls.items()
        }
