"""Gives the examples of the wrappers' methods the names that their class's example defines."""

import doctest
import functools

import pytest


@functools.cache
def names_from_the_class_example():
    import keras_ctk as ctk

    names = {}
    for example in doctest.DocTestParser().get_examples(ctk.ConnectivityLaplace.__doc__):
        exec(example.source, names)
    return names


@pytest.fixture(autouse=True)
def _continue_the_class_example(request):
    if isinstance(request.node, pytest.DoctestItem) and "._wrappers." in request.node.name:
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
        names = names_from_the_class_example()
        copies = {name: names[name]._frozen() for name in ("bayes", "classifier")}
        request.node.dtest.globs.update(names | copies)


def pytest_itemcollected(item):
    if isinstance(item, pytest.DoctestItem) and "._wrappers." in item.name:
        item.add_marker(pytest.mark.xdist_group("wrappers' examples"))
