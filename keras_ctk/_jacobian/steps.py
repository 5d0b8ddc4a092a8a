"""Compiling a function of one batch that uses a linearisation's products."""

from collections.abc import Callable, Hashable

from keras_ctk._base.types import JitCompile, Nest
from keras_ctk._data.run import Feed
from keras_ctk._data.step import Compiled, Step
from keras_ctk._jacobian.linearisation import Linearisation


def product_step(
    linear: Linearisation,
    function: Callable[..., Nest],
    *uses: str,
    key: Hashable,
    inputs_only: bool = False,
) -> Step:
    """Returns a step that uses these products. It runs under XLA if all of them allow that.

    `key` must name the function and everything that it reads besides its arguments and the
    network. Later steps with the same key are then neither traced nor compiled again.
    """

    def configuration() -> tuple[JitCompile, Compiled]:
        routes = [linear.products.route(product) for product in uses]
        mode = all(route.xla for route in routes) and linear.products.jit_compile
        return mode, _cached(linear, (key, *(route.name for route in routes)))

    def recover(error: Exception, feed: Feed) -> tuple[JitCompile, Compiled] | None:
        """Moves a product that has failed to another route, unless the inputs are at fault."""
        linear.signature.check_callable(feed.x)
        return configuration() if linear.products.fall_back(uses, error) else None

    return Step(function, *configuration(), linear.replicas, recover, inputs_only, linear.xla_use)


def plain_step(
    linear: Linearisation, function: Callable[..., Nest], key: Hashable, inputs_only: bool = False
) -> Step:
    """Returns a step without XLA, since one forward pass is over before it would have compiled."""
    return Step(function, False, _cached(linear, key), linear.replicas, inputs_only=inputs_only)


def _cached(linear: Linearisation, key: Hashable) -> Compiled:
    return linear.traces.steps.setdefault(key, Compiled())
