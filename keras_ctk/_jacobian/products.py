"""A network's Jacobian products, each by the first route that passes the self-checks."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf

from keras_ctk._base.devices import crashes_on_broadcasts, has_gpu, usable
from keras_ctk._base.types import JitCompile, Nest, Tensor
from keras_ctk._data.fingerprint import digest
from keras_ctk._data.step import XLA_ERRORS, Compiled, xla_refused
from keras_ctk._data.traced import Traced
from keras_ctk._jacobian import failing_layer
from keras_ctk._jacobian.checks import Reference
from keras_ctk._jacobian.frozen_prefix import FrozenPrefix, find_prefix
from keras_ctk._jacobian.routes import FREE_AXES, ROUTES, pull_back, quiet_logs
from keras_ctk._network.last_hidden import with_last_hidden
from keras_ctk._network.network import Network

_DISAGREES = "⟨Jv, u⟩ differs from ⟨v, Jᵀu⟩"


@dataclass(frozen=True)
class Chosen:
    """A route that has passed, and whether it also passed under XLA."""

    name: str
    function: Traced
    xla: bool


class Traces:
    """The traced functions of one network. They take the weights as arguments, so they are shared.

    Attributes:
        broken: Why a route, by product, name and use of XLA, could not be run at all.
        steps: What has been compiled of each kind of step.
        checked: For the weights and inputs that were last checked, the routes chosen in each mode.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self.forward = Traced(network, (0, 1))
        self.reverse = Traced(partial(pull_back, network))
        self.last_hidden = Traced(partial(with_last_hidden, network), (0, 1))
        self.routes = {
            (product, name): Traced(partial(route, network), (0, 1, FREE_AXES[product]))
            for product, routes in ROUTES.items()
            for name, route in routes.items()
        }
        self.compiled = {key: Traced(route, xla=True) for key, route in self.routes.items()}
        self.broken: dict[tuple[str, str, bool], str] = {}
        self.steps: dict[Any, Compiled] = {}
        self.checked: dict[int, dict[JitCompile, dict[str, Chosen | str]]] = {}
        self._prefix: list[FrozenPrefix | None] = []

    def prefix(self, values: list[Tensor]) -> FrozenPrefix | None:
        self._prefix = self._prefix or [find_prefix(self.network, self.forward, values)]
        return self._prefix[0]


class Products:
    """The routes that pass the self-checks at the given weights.

    `jit_compile="auto"` means XLA on a GPU, and on a CPU unless the model has convolutions, whose
    gradients XLA computes several times slower there, or loops, which it mostly refuses after long
    tries. `trusted` is what `passed` gave for the same weights; other routes are then checked only
    when they are needed.
    """

    def __init__(
        self,
        traces: Traces,
        jit_compile: JitCompile,
        values: list[Tensor],
        x: Nest,
        trusted: Mapping[str, Sequence[Any]] | None = None,
    ) -> None:
        self._traces, self.network = traces, traces.network
        self.forward, self.reverse = traces.forward, traces.reverse
        self._strings = any(leaf.dtype.kind == "O" for leaf in tf.nest.flatten(x))
        flow = self.network.structure.flow
        slow = (flow.convolutions or flow.loops) and not has_gpu()
        self.jit_compile = (
            False if jit_compile == "auto" and (slow or self._strings) else usable(jit_compile)
        )
        self._values, self._x = values, x
        self._reference: Reference | None = None
        self._modes: dict[JitCompile, dict[str, Chosen | str]] = {}
        self._chosen: dict[str, Chosen | str] = {
            product: Chosen(name, traces.routes[product, name], xla)
            for product, (name, xla) in (trusted or {}).items()
            if (product, name) in traces.routes
        }
        if trusted is None:
            state = digest([values, x])
            if state not in traces.checked:
                self.check_model()
                traces.checked = {state: {}}
            self._modes = traces.checked[state]
            self._chosen = self._modes.setdefault(self.jit_compile, {})

    @property
    def xla_for_vectors(self) -> bool:
        """Whether to compile plain algebra on vectors too, which on a CPU gains nothing."""
        return self.jit_compile is True or (bool(self.jit_compile) and has_gpu())

    def for_few_passes(self) -> "Products":
        """Without the XLA that "auto" would use on a CPU, where compiling would take longer."""
        if self.xla_for_vectors or not self.jit_compile:
            return self
        plain = copy.copy(self)
        plain.jit_compile, plain._chosen = False, self._modes.setdefault(False, {})
        for product, route in self._chosen.items():
            if isinstance(route, Chosen) and not route.xla:
                plain._chosen.setdefault(product, route)
        return plain

    def check_model(self) -> Reference:
        """Refuse a model that is no function or has a wrong derivative. It runs only once."""
        given = self.network, self.forward, self.reverse, self._values, self._x
        self._reference = self._reference or Reference(*given)
        return self._reference

    def passed(self) -> dict[str, tuple[str, bool]]:
        found = self._chosen.items()
        return {
            product: (each.name, each.xla) for product, each in found if isinstance(each, Chosen)
        }

    def has(self, product: str) -> bool:
        if product not in self._chosen:
            with quiet_logs():
                self._chosen[product] = self._choose(product)
        return isinstance(self._chosen[product], Chosen)

    def route(self, product: str) -> Chosen:
        """Self-check the routes for a product, if that is still to do, and refuse if all fail."""
        self.has(product)
        chosen = self._chosen[product]
        if isinstance(chosen, str):
            reference = self.check_model()
            raise failing_layer.no_derivative(
                self.network, reference.point.values, reference.x, chosen
            )
        return chosen

    def fall_back(self, products: Sequence[str], error: Exception) -> bool:
        """After a failure at other shapes than were checked: move one product to a later route."""
        for product in products:
            name = self.route(product).name
            for xla in (True, False):
                self._traces.broken[product, name, xla] = f"by {name}: {error!s}"
            with quiet_logs(), contextlib.suppress(ValueError):
                if isinstance(following := self._choose(product), Chosen):
                    self._chosen[product] = following
                    return True
            for xla in (True, False):
                del self._traces.broken[product, name, xla]
        return False

    def _choose(self, product: str) -> Chosen | str:
        """The first route that passes, or why the last one failed."""
        failure = ""
        modes = (True, False) if self.jit_compile == "auto" else (bool(self.jit_compile),)
        # Keras's recurrent layers have no forward mode, and trying it takes seconds.
        loops = self.network.structure.flow.loops
        broadcasts = self.network.structure.flow.broadcasts and crashes_on_broadcasts()
        for name in sorted(ROUTES[product], key=lambda name: loops and "forward mode" in name):
            if self._strings and name == "vectorised" and product not in ("jvp", "vjp"):
                continue  # It would pass here, and fail once two strings differ in length.
            if "vectorised" in name and broadcasts:
                continue
            for xla in modes:
                failure = self._failure(product, name, xla)
                if not failure:
                    return Chosen(name, self._traces.routes[product, name], xla)
        if self.jit_compile is True and not failure.endswith(_DISAGREES):
            raise xla_refused(failure)
        return failure

    def _failure(self, product: str, name: str, xla: bool) -> str:
        """Why a route fails; empty if it passes."""
        traces = self._traces
        if (product, name, xla) not in traces.broken:
            route = (traces.compiled if xla else traces.routes)[product, name]
            try:
                return (
                    "" if self.check_model().agrees(product, route) else f"by {name}, {_DISAGREES}"
                )
            except (MemoryError, tf.errors.ResourceExhaustedError):
                raise
            except Exception as error:  # A route that TensorFlow lacks can raise anything.
                for mode in {xla} if isinstance(error, XLA_ERRORS) else {True, False}:
                    traces.broken[product, name, mode] = f"by {name}: {error!s}"
        return traces.broken[product, name, xla]
