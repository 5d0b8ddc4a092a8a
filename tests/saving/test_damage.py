"""A damaged file loads with the same answers or is refused, and a refusal changes nothing."""

import h5py
import numpy as np
import pytest
import saved_cases
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = [
    pytest.mark.xdist_group("damage"),
    pytest.mark.filterwarnings("ignore:.*far less confident"),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For each kind, the object, its answers and the bytes of its file."""
    folder, found = tmp_path_factory.mktemp("saved"), {}
    for name, file in (
        ("kronecker", "a.weights.h5"),
        ("kronecker", "a.keras"),
        ("ewc", "b.weights.h5"),
    ):
        made = found["a.weights.h5"][1] if file == "a.keras" else saved_cases.CASES[name]()
        (made.save if file == "a.keras" else made.save_weights)(folder / file)
        found[file] = name, made, saved_cases.answers(name, made), (folder / file).read_bytes()
    return folder, found


def loads_alike_or_is_refused(saved, file, change):
    """Returns whether it was refused."""
    folder, (name, made, want, content) = saved[0], saved[1][file]
    (folder / f"damaged.{file}").write_bytes(change(content))
    try:
        made.load_weights(folder / f"damaged.{file}")
        refused = False
    except ValueError:
        refused = True
    np.testing.assert_array_equal(saved_cases.answers(name, made), want)
    return refused


FILES = st.sampled_from(["a.weights.h5", "a.keras", "b.weights.h5"])


@given(FILES, st.floats(0, 0.999))
@settings(max_examples=20)
def test_a_truncated_file_is_refused(saved, file, share):
    assert loads_alike_or_is_refused(saved, file, lambda whole: whole[: int(share * len(whole))])


@given(FILES, st.integers(0, 2**31))
def test_an_altered_file(saved, file, seed):
    def flipped(content):
        rng, changed = np.random.default_rng(seed), np.frombuffer(content, np.uint8).copy()
        changed[rng.choice(np.flatnonzero(changed))] ^= 1 << rng.integers(8)
        return changed.tobytes()

    loads_alike_or_is_refused(saved, file, flipped)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"prior_scale": 1.0', b'"prior_scale": 3.0'),
        (b'"keras_ctk_format": 3', b'"keras_ctk_format": 1'),
    ],
)
def test_a_header_that_is_still_json_is_refused(saved, old, new):
    assert loads_alike_or_is_refused(saved, "a.weights.h5", lambda whole: whole.replace(old, new))


def test_an_ewcs_own_weights_are_checked(saved):
    kernel = saved[1]["b.weights.h5"][1].model.get_weights()[0]
    old, new = kernel.tobytes(), (kernel + 1).tobytes()
    assert loads_alike_or_is_refused(saved, "b.weights.h5", lambda whole: whole.replace(old, new))


@pytest.mark.parametrize(
    ("header", "message"),
    [(b"[" * 100_000, "nested more than 64"), (b" " * 2**25, "limit is"), (None, "declares")],
    ids=["deep", "long", "vast"],
)
def test_absurd_sizes_and_nesting_are_refused(saved, header, message):
    folder, (_, made, _, content) = saved[0], saved[1]["a.weights.h5"]
    (path := folder / "absurd.weights.h5").write_bytes(content)
    with h5py.File(path, "r+") as file:
        del file["vars/keras_ctk"]
        if header is None:
            file.create_dataset("vars/keras_ctk", (2**40,), np.uint8)
        else:
            file["vars/keras_ctk"] = np.frombuffer(header, np.uint8)
    with pytest.raises(ValueError, match=message):
        made.load_weights(path)
