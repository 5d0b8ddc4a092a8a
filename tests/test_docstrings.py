"""Every public name has a docstring as Keras writes them, and a place in the reference."""

import ast
import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import pytest

import keras_ctk as ctk

REFERENCE = (Path(__file__).parent.parent / "docs" / "reference.md").read_text("utf-8")
# Each entry of the reference, with the indented options under it.
ENTRIES = dict(re.findall(r"^::: keras_ctk\.(\S+)\n((?: +.*\n)*)", REFERENCE, re.MULTILINE))


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("keras_ctk.")


def public_names():
    exported = {name: getattr(ctk, name) for name in (*ctk.__all__, "sklearn")}
    for name, value in exported.items():
        if inspect.ismodule(value):
            yield from ((f"{name}.{each}", getattr(value, each)) for each in value.__all__)
        else:
            yield name, value


def listed_methods(name, cls):
    """Yields the methods that the reference lists for a class, and that this package defines.

    Without a list, they are all the public methods except the hooks that Keras or scikit-learn
    calls, such as `get_config` and `on_epoch_end`.
    """
    members = re.search(r"members: (false|\[[^]]*\])", ENTRIES.get(name, ""))
    if members:
        names = re.findall(r"\w+", members[1]) if members[1] != "false" else []
    else:
        hooks = {each for base in cls.__mro__ if not is_ours(base) for each in vars(base)}
        names = [each for each in dir(cls) if not each.startswith("_") and each not in hooks]
    for each in names:
        method = getattr(cls, each, None)
        if inspect.isroutine(method) and is_ours(method):
            yield f"{name}.{each}", method


NAMES = dict(public_names())
METHODS = {
    method_name: method
    for name, value in NAMES.items()
    if inspect.isclass(value)
    for method_name, method in listed_methods(name, value)
}


def sections_of(value):
    """Returns the text under each heading, such as "Args:", of an object's own docstring."""
    docstring = inspect.cleandoc(value.__doc__ or "")
    return dict(re.findall(r"^(\w+):\n((?: {4}.*\n|\n)*)", docstring + "\n", re.MULTILINE))


def entries_of(section):
    return re.findall(r"^ {4}\**(\w+):", section, re.MULTILINE)


def returns_something(function):
    annotation = inspect.signature(function).return_annotation
    if annotation is not inspect.Signature.empty:
        return annotation not in (None, "None")
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
    return any(isinstance(node, ast.Return) and node.value for node in nodes)


def faults_of(value):
    """Lists what the docstring of a class, function or method lacks."""
    sections, faults = sections_of(value), []
    heading, parameters = "Args", []
    if not inspect.isclass(value):
        parameters = list(inspect.signature(value).parameters)
        if returns_something(value) and not {"Returns", "Yields"} & set(sections):
            faults.append("There is no Returns section.")
    elif issubclass(value, tuple) or (dataclasses.is_dataclass(value) and "Args" not in sections):
        heading, parameters = "Attributes", list(inspect.signature(value).parameters)
    elif inspect.isfunction(value.__init__):
        parameters = list(inspect.signature(value.__init__).parameters)
    parameters = [each for each in parameters if each != "self" and not each.startswith("_")]
    described = entries_of(sections.get(heading, ""))
    if value is ctk.LinearizedLaplace:  # Its docstring refers to the other wrapper's arguments.
        described += entries_of(sections_of(ctk.ConnectivityLaplace)["Args"])
    if missing := [each for each in parameters if each not in described]:
        faults.append(f"{heading} lacks {', '.join(missing)}.")
    if ">>> " not in sections.get("Example", ""):
        faults.append("There is no Example section with a doctest.")
    return faults


@pytest.mark.parametrize("name", [*NAMES, *METHODS])
def test_the_docstring_has_arguments_a_result_and_an_example(name):
    faults = faults_of((NAMES | METHODS)[name])
    assert not faults, " ".join(faults)


def test_an_incomplete_docstring_is_noticed():
    def scale(values, factor, **options) -> list:
        """Multiplies the values.

        Args:
            values: What to multiply by the factor: numbers.
        """

    assert faults_of(scale) == [
        "There is no Returns section.",
        "Args lacks factor, options.",
        "There is no Example section with a doctest.",
    ]
