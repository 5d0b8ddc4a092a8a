"""The self-checks: that the model is a function, and that its derivatives are right.

A plain reverse pass is compared with finite differences, loosely, since ReLUs have kinks. Every
route is then compared with that pass, tightly, through ⟨Jv, u⟩ = ⟨v, Jᵀu⟩.
"""

import functools
from collections.abc import Callable

import numpy as np
import scipy.linalg
import tensorflow as tf

from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._data.traced import Traced
from keras_ctk._jacobian import failing_layer
from keras_ctk._jacobian.differences import matches_differences
from keras_ctk._jacobian.routes import Point
from keras_ctk._network.call import PureModel
from keras_ctk._network.internals import all_layers
from keras_ctk._network.model_structure import plain_outputs, same_outputs
from keras_ctk._network.network import Network

CHECK_BYTES = 160
"""The memory that the checks need for each of an example's outputs."""
_EXAMPLES = 4
_SMALL = 0.02
# Rounding can move a ReLU across its kink, or a window's maximum to another element.
_ROUTE_TOLERANCE = 1e-2


class Reference:
    """Rows Jᵢᵀuᵢ for a few examples, which have passed the checks and judge the routes."""

    def __init__(
        self, network: Network, forward: Traced, reverse: Traced, values: list[Tensor], x: Nest
    ) -> None:
        self._network = network
        self._rng = np.random.default_rng(0)
        self.x = _few(x)
        # A variable that is all zero, as many are at first, would hide the layers before it.
        filled = [
            value if np.any(value) else value + _SMALL * self._signs(value.shape)
            for value in network.chosen(values)
        ]
        values = network.replace(values, filled)
        theta = network.flatten(filled).numpy()
        self.point = Point(values, tf.constant(typical_size(network, values)))

        def outputs_at(values: list[Tensor], x: Nest = self.x) -> list[Array]:
            return [output.numpy() for output in forward(values, x).outputs]

        outputs = outputs_at(values)
        self._check_function(outputs_at, outputs)
        self._cotangents = [self._signs(output.shape) for output in outputs]
        self._rows, norms = np.empty((_EXAMPLES, network.size), network.dtype.name), []
        try:
            for i in range(_EXAMPLES):
                parts = reverse(self.point, self.x, self._only(i))
                self._rows[i] = network.flatten(parts)
                norms.append([np.sum(np.square(part, dtype=float)) for part in parts])
        except (LookupError, NotImplementedError, tf.errors.OpError) as error:
            raise failing_layer.no_derivative(network, values, self.x, str(error)) from error
        self._norms = np.array(norms)
        if not np.isfinite(self._rows).all():
            raise failing_layer.no_derivative(network, values, self.x, "the gradient holds NaN")

        # Weights at exactly zero stay put: a ReLU is often exactly on its kink there.
        directions = self._signs((3, network.size)) * (theta != 0)

        def projections(step: float) -> Array:
            moved = [move(network, values, step * theta_sized) for theta_sized in steps]
            return np.stack([self._project(outputs_at(values)) for values in moved])

        steps = directions * self.point.scale.numpy()
        rounding = np.finfo(np.float32).eps * np.sqrt(sum(np.sum(f**2.0) for f in outputs))
        if not matches_differences(projections, directions @ self._rows.T, float(rounding)):
            raise failing_layer.no_derivative(
                network, values, self.x, "it fails finite differences"
            )

    def agrees(self, product: str, route: Callable[[Point, Nest, Nest], Nest]) -> bool:
        """Whether a route for one of the products gives the reference's numbers."""
        if product == "jvp":
            vectors = self._signs((2, self._network.size))
            images = [image.numpy() for image in route(self.point, self.x, vectors)]
            got = np.stack([self._project([image[s] for image in images]) for s in range(2)])
            want = vectors @ self._rows.T
        elif product == "vjp":
            mix = self._signs((2, _EXAMPLES))
            got = route(self.point, self.x, [mix[..., None, None] * u for u in self._cotangents])
            want = mix @ self._rows
        else:
            got = route(self.point, self.x, self._cotangents)
            want = self._norms if product == "norms" else self._rows
            want = np.einsum("ip,ip->p", want, want, dtype=float) if product == "squares" else want
        # Unlike NumPy's, this norm does not overflow in float32.
        norm = functools.partial(scipy.linalg.norm, check_finite=False)
        error = norm(np.ravel(np.asarray(got) - want)) if np.shape(got) == want.shape else np.inf
        return bool(error <= _ROUTE_TOLERANCE * norm(want.ravel()))

    def _check_function(self, outputs_at: Callable[..., list[Array]], outputs: list[Array]) -> None:
        pure, values = self._network.structure.pure, self.point.values
        if not all(np.isfinite(output).all() for output in outputs):
            raise failing_layer.not_finite(pure, values, self.x)
        updates = pure(values, self.x).updates
        updated = [updates.get(i, value) for i, value in enumerate(values)]
        if not same_outputs(outputs, outputs_at(updated), 1e-3):
            raise failing_layer.not_repeatable(pure, values, updated, self.x)
        order = np.array([2, 0, 0, 0])
        shuffled = _take(self.x, order)
        if not same_outputs(_take(outputs, order), outputs_at(values, shuffled), 1e-2):
            raise failing_layer.mixes_rows(pure, values, self.x, shuffled, order)

    def _signs(self, shape: tuple[int, ...]) -> Array:
        bits = self._rng.integers(2, size=shape, dtype=np.int8)
        return np.asarray(2 * bits - 1).astype(self._network.dtype.name)

    def _only(self, example: int) -> list[Array]:
        return [u * (np.arange(_EXAMPLES) == example)[:, None, None] for u in self._cotangents]

    def _project(self, outputs: list[Array]) -> Array:
        pairs = zip(outputs, self._cotangents, strict=True)
        return np.sum([(f.astype(np.float64) * u).sum((1, 2)) for f, u in pairs], axis=0)


def check_same_function(pure: PureModel, values: list[Tensor], x: Nest) -> None:
    """Refuse a model whose own call, on this device, is not the function that is linearised."""
    x = _few(x)
    try:
        own = tf.nest.flatten(pure.unaltered(values, x).outputs)
    except ValueError:
        if any(getattr(each, "use_cudnn", None) is True for each in all_layers(pure.model)):
            return  # Without a GPU, the model has no call of its own to compare with.
        raise
    own = [np.asarray(output, np.float64) for output in own]
    if not same_outputs(own, plain_outputs(pure, values, x), 1e-2):
        raise failing_layer.other_function(pure, values, x)


def typical_size(network: Network, values: list[Tensor]) -> Array:
    """|θ|, with a small size in place of zero so that every weight takes part in a check."""
    size = np.abs(network.flatten(network.chosen(values)))
    return np.where(size > 0, size, size.dtype.type(_SMALL))


def move(network: Network, values: list[Tensor], step: Array) -> list[Tensor]:
    """The values with `step`, of length P, added to the chosen ones."""
    parts = zip(network.chosen(values), network.split(tf.convert_to_tensor(step)), strict=True)
    return network.replace(values, [value + part for value, part in parts])


def _few(x: Nest) -> Nest:
    return _take(x, np.linspace(0, len(tf.nest.flatten(x)[0]) - 1, _EXAMPLES).astype(int))


def _take(nest: Nest, rows: Array) -> Nest:
    return tf.nest.map_structure(lambda leaf: leaf[rows], nest)
