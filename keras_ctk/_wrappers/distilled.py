"""A posterior's uncertainty in one forward pass."""

from typing import Any, Self, cast

import keras

from keras_ctk._distillation.fidelity import Fidelity
from keras_ctk._distillation.predictor import Distillation
from keras_ctk._posterior.covariance import Groups
from keras_ctk._posterior.fitted import Fitted
from keras_ctk._posterior.options import PosteriorOptions
from keras_ctk._saving import stored_distillation
from keras_ctk._saving.file_format import serializable
from keras_ctk._wrappers.storing import StoredWrapper


@serializable
class Distilled(StoredWrapper):
    """A network with a small head that gives its posterior's uncertainty in one forward pass.

    A wrapper's `distill` makes it, and `keras.saving.load_model` loads it. It has a wrapper's
    methods for predicting, deciding, saving and exporting, and it also exports to LiteRT and ONNX.
    It holds no samples, factors or examples, and it takes no derivative. It starts without
    conformal scores. If the posterior had any, it refuses intervals, quantiles and sets until you
    call its own `conformalize`.

    The head describes each example, token or pixel alone. So it refuses a covariance between two of
    them, which `function_distribution(x, "joint")` would need.

    Raises:
        TypeError: If it is constructed directly.

    Example:
        With `bayes` and the data from the example of `ConnectivityLaplace`:

        >>> fast = bayes.distill(x, verbose=0)
        >>> fast.conformalize(x_cal, y_cal)
        >>> lower, upper = fast.predict_interval(x_test, 0.9)
        >>> round(float(np.mean((lower <= y_test) & (y_test <= upper))), 1)
        0.9
    """

    _kind = "Distilled"

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        raise TypeError(
            "To make a `Distilled`, call `distill(x)` on a fitted `ConnectivityLaplace`."
        )

    @classmethod
    def _around(cls, model: keras.Model, name: str | None, **options: Any) -> Self:
        made = cls.__new__(cls)
        StoredWrapper.__init__(made, model, PosteriorOptions(**options), name)
        return made

    @property
    def fidelity(self) -> Fidelity:
        """How closely it follows the posterior, on inputs that its head was not fitted to.

        Returns:
            A `Fidelity`.

        Example:
            >>> round(bayes.distill(x, verbose=0).fidelity.variance_ratio.near)
            1
        """
        return cast(Distillation, self._fitted()).fidelity

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "A distilled model is not fitted. Fit the posterior, and distil it."
        )

    def _to_arrays(self, fitted: Fitted) -> tuple[dict[str, Any], Groups]:
        return stored_distillation.to_arrays(cast(Distillation, fitted))

    def _from_arrays(self, facts: dict[str, Any], groups: Groups) -> Fitted:
        return stored_distillation.from_arrays(facts, groups, self.model, self._setup.options)
