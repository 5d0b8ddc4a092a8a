"""scikit-learn's protocol. It is the one place that imports scikit-learn."""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ImportError('`keras_ctk.sklearn` needs scikit-learn: `pip install "scikit-learn>=1.6"`.')
