"""scikit-learn estimators that train a Keras model and then fit its posterior."""

from keras_ctk._estimators.laplace import LaplaceClassifier, LaplaceRegressor

__all__ = ["LaplaceClassifier", "LaplaceRegressor"]
