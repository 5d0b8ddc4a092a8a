"""The measurements behind `docs/benchmarks.md`. `python -m benchmarks` lists them.

Each sub-package except `shared` answers one question, which is its docstring. In it, each module
whose name has no leading underscore is a benchmark: it has a `main()`, and the first line of its
docstring describes it.

The `__init__.py` files and `shared/timing.py` must not import TensorFlow or Keras, because the
`_peer` modules run in a PyTorch environment that has neither.
"""
