"""How many examples a step on the network may take at once."""

import math
from dataclasses import dataclass, replace

from keras_ctk._base import arguments
from keras_ctk._base.devices import has_gpu
from keras_ctk._data.run import SMALL_WORK, batch_size_within
from keras_ctk._jacobian.linearisation import Linearisation

# Larger batches of per-example gradients, or of a tiny model, outgrow the processor's caches.
_MOST_GRADIENT_BYTES, _MOST_CACHED_NUMBERS, _LONGEST_BATCH = 2**27, 2**22, 4096
_MOST_REUSED_BYTES, _SHORTEST_BATCH, _FEWEST_VECTORS = 2**26, 8, 8
NUMBERS_FOR_A_LABEL = 12
"""For each output: its one-hot label and the terms of its loss, some of them in float64."""


@dataclass(frozen=True)
class BatchSizer:
    """Chooses batch sizes that keep a step well inside the memory budget.

    Attributes:
        budget: The memory budget, in bytes.
        max_size: The largest batch size to choose.
        input_size: How many numbers the inputs of the largest example have.
        from_features: Whether the steps start after the frozen prefix.
    """

    linear: Linearisation
    budget: float
    max_size: int
    input_size: int = 0
    from_features: bool = False

    def for_products(self, vectors: int = 0) -> int:
        """Returns the size for products with this many vectors. With none, it is a forward pass."""
        outputs = sum(math.prod(head.shape) for head in self.linear.structure.heads)
        numbers = self.linear.flow.activations * (vectors + 2) + NUMBERS_FOR_A_LABEL * outputs
        return self._within(self.budget / 8, numbers)

    def for_gradients(self, product: str) -> int:
        """Returns the size for a product that takes a gradient for each example."""
        linear, flow = self.linear, self.linear.flow
        numbers = linear.size + 3 * flow.activations
        all_chosen = flow.reaching <= set(linear.network.indices)
        if product != "rows" and all_chosen and linear.products.route(product).name == "vectorised":
            numbers -= flow.factored
        return self._within(min(self.budget / 8, _MOST_GRADIENT_BYTES), numbers)

    def for_curvature(self, vectors: int, may_lengthen: bool) -> tuple[int, int]:
        """Returns the size for a product with G, and how many of the vectors to take at once.

        On a CPU the allocator does not reuse large arrays, and fresh pages are slow. A shorter
        batch would spend its time reading and writing the vectors, so they take turns instead.
        """
        linear, size = self.linear, self.for_products(vectors)
        each = linear.dtype.size * (linear.size + size * linear.flow.activations)
        if has_gpu() or vectors * each < _MOST_REUSED_BYTES:
            return size, vectors
        divisors = (n for n in range(_FEWEST_VECTORS, vectors) if vectors % n == 0)
        group = next(divisors, vectors)
        if not linear.flow.convolutions:
            longest = self.max_size * (2 if may_lengthen else 1)
            return replace(self, max_size=longest).for_products(group), group
        size = self.for_products(group)
        needed = linear.flow.activations * group * linear.dtype.size
        fewest = max(_SHORTEST_BATCH, int(linear.size // linear.flow.activations))
        return min(size, max(batch_size_within(_MOST_REUSED_BYTES, needed, size), fewest)), group

    def lengthened(self, size: int, numbers: float, rows: bool) -> int:
        """Returns a size above `max_size` for a small model, whose step is mostly overhead.

        `numbers` is how many each example holds besides the network's activations. With `rows`,
        each example also has a row of J. Without, the step is a forward pass.
        """
        numbers += 3 * self.linear.structure.flow.activations + rows * self.linear.size
        most = _MOST_CACHED_NUMBERS if rows else _MOST_REUSED_BYTES / self.linear.dtype.size
        room = min(most, self.budget / 64)
        longest = batch_size_within(room, numbers, _LONGEST_BATCH)
        return size if size < self.max_size else max(size, longest)

    def _within(self, room: float, numbers: float) -> int:
        structure = self.linear.structure
        if self.linear.prefix and not self.from_features:
            numbers += structure.flow.activations
        needed = numbers * structure.growth(self.input_size) * self.linear.dtype.size
        remedy = "Lower `num_samples`, use shorter or smaller inputs"
        arguments.within_budget("A single example", needed, max(self.budget, SMALL_WORK), remedy)
        return batch_size_within(room, needed, self.max_size)
