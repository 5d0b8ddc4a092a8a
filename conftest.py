"""Lets the example in a method's docstring continue the example of its class."""

import doctest
import functools
import pkgutil

import pytest

# The class whose example comes first, by a part of the doctest's name.
CONTINUED = {
    "._wrappers.": "ConnectivityLaplace",
    ".fidelity.": "ConnectivityLaplace",
    "._monitoring.": "ConnectivityLaplace",
    "._plots.monitor.": "ConnectivityLaplace",
    ".EWC.": "EWC",
    ".LaplaceRegressor.": "sklearn.LaplaceRegressor",
    ".LaplaceClassifier.": "sklearn.LaplaceClassifier",
}


def continued_class(item):
    names = (name for part, name in CONTINUED.items() if part in item.name)
    return next(names, None) if isinstance(item, pytest.DoctestItem) else None


@functools.cache
def names_from_the_example_of(name):
    names, docstring = {}, pkgutil.resolve_name(f"keras_ctk:{name}").__doc__
    for example in doctest.DocTestParser().get_examples(docstring):
        exec(example.source, names)
    return names


@pytest.fixture(autouse=True)
def _continue_the_class_example(request):
    if name := continued_class(request.node):
        monkeypatch = request.getfixturevalue("monkeypatch")
        monkeypatch.chdir(request.getfixturevalue("tmp_path"))
        # On a slow machine, a progress bar would become part of the example's output.
        monkeypatch.setattr("keras_ctk._wrappers.progress._QUIET_SECONDS", float("inf"))
        # An example may change a wrapper, so each gets copies of them.
        for key, value in names_from_the_example_of(name).items():
            is_wrapper = hasattr(type(value), "conformalize")
            request.node.dtest.globs[key] = value._frozen() if is_wrapper else value


def pytest_itemcollected(item):
    if name := continued_class(item):
        item.add_marker(pytest.mark.xdist_group(name))
