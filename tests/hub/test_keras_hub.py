"""KerasHub's tasks take raw text and images everywhere. `make test-hub` runs this file.

The expected values come from tokens and pixels that the tests work out themselves.
"""

import functools
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import oracle
import pandas as pd
import problems
import pytest
import tensorflow as tf

import keras_ctk as ctk
from keras_ctk._network import copying

keras_hub = pytest.importorskip("keras_hub")

WORDS = ["good", "bad", "film", "plot", "very", "the", "naïve"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
LENGTH, SCALE = 8, 0.7
RNG = np.random.default_rng(0)
TEXT = list(dict.fromkeys(" ".join(RNG.choice(WORDS, RNG.integers(2, 7))) for _ in range(200)))
LABELS = np.array([each.count("good") > each.count("bad") for each in TEXT], "int32")
TRAIN, VAL, CAL, NEW = slice(40), slice(40, 70), slice(70, 110), slice(110, 113)
SERVE = """
import sys, tensorflow as tf, tensorflow_text
served = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
print(served(text=tf.constant(sys.argv[2:]))["probabilities"].numpy().ravel().tolist())
assert "keras_hub" not in sys.modules and "keras_ctk" not in sys.modules
"""


def tokens(*segments):
    ids, which = np.zeros((2, len(segments[0]), LENGTH), "int32")
    for row, texts in enumerate(zip(*segments, strict=True)):
        found = [2]
        for n, text in enumerate(texts):
            start = len(found)
            found += [*map(VOCABULARY.index, text.split()), 3]
            which[row, start : len(found)] = n
        ids[row, : len(found)] = found
    return {"token_ids": ids, "padding_mask": ids > 0, "segment_ids": which}


def shaken(model):
    rng = np.random.default_rng(1)
    for weight in model.weights:
        weight.assign(weight + 0.4 * rng.normal(size=weight.shape).astype("float32"))
    return model


def new_classifier():
    tokenizer = keras_hub.models.BertTokenizer(VOCABULARY)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, LENGTH)
    backbone = keras_hub.models.BertBackbone(len(VOCABULARY), 1, 2, 4, 8, 0.0, LENGTH)
    model = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor, dropout=0.0)
    backbone.enable_lora(1)
    return shaken(model)


classifier = problems.shared(new_classifier)


def exact(model, x, y=None, **options):
    bayes = ctk.ConnectivityLaplace(model, method="exact", prior_scale=SCALE)
    return problems.fit(bayes, x, y, **options)


@functools.cache
def posterior():
    return exact(classifier(), TEXT[TRAIN], LABELS[TRAIN])


def oracle_variance(model, x, new):
    [(f, jacobian)] = oracle.linearise(model, x)
    covariance = oracle.covariance(oracle.curvature("categorical", f, jacobian), SCALE)
    [(_, jacobian)] = oracle.linearise(model, new)
    return np.einsum("ntkk->nk", oracle.output_covariance(jacobian, covariance))


def test_a_posterior_of_lora_on_strings_is_the_oracles():
    wanted = oracle_variance(classifier(), tokens(TEXT[TRAIN]), tokens(TEXT[NEW]))
    np.testing.assert_allclose(problems.variance(posterior(), TEXT[NEW]), wanted, rtol=2e-3)


FORMS = {
    "as many strings as the model has inputs": lambda text: text,
    "tuple": tuple,
    "array": np.array,
    "bytes": lambda text: np.char.encode(text),
    "series": lambda text: pd.Series(text, index=[7, 5, 6]),
    "tensor": tf.constant,
    "unbatched dataset": tf.data.Dataset.from_tensor_slices,
    "tfds": lambda text: tf.data.Dataset.from_tensor_slices({"text": text, "label": [0, 1, 0]}),
    "generator": lambda text: (np.array([each]) for each in text),
    "tokens": tokens,
}


@pytest.mark.parametrize("form", FORMS)
def test_text_in_any_form_gives_what_its_tokens_give(form):
    got, wanted = (problems.variance(posterior(), f(TEXT[NEW])) for f in (FORMS[form], tokens))
    np.testing.assert_allclose(got, wanted, rtol=1e-4)


def test_a_tuple_of_lists_is_a_pair_of_segments():
    pair = ["good film", "bad", "the plot"], ["very bad", "the film", "good"]
    got, wanted = (problems.variance(posterior(), x) for x in (pair, tokens(*pair)))
    np.testing.assert_allclose(got, wanted, rtol=1e-4)


def test_calls_on_tensors_take_strings_in_and_out_of_a_graph():
    bayes, text = posterior(), tf.constant(TEXT[NEW])
    wanted = bayes.predict(tokens(TEXT[NEW]), verbose=0)
    np.testing.assert_allclose(bayes(text).probs_parameter(), wanted, atol=1e-4)
    layer = bayes.as_layer()
    np.testing.assert_allclose(tf.function(layer)(text)["probabilities"], wanted, atol=1e-4)


def test_a_missing_text_is_refused():
    with pytest.raises(ValueError, match=r"preprocessor cannot take.*no value missing"):
        posterior().predict(pd.Series(["good", None, "bad"]), verbose=0)


def test_sharpness_and_kernels_take_strings():
    [(_, jacobian)] = oracle.linearise(model := classifier(), tokens(TEXT[NEW]))
    found = ctk.connectivity_sharpness(model, TEXT[NEW], estimator="exact")
    assert found.value == pytest.approx(np.sum(jacobian**2) / 3, rel=1e-3)
    kernel = ctk.connectivity_kernel(model, TEXT[NEW]).reshape(6, 6)
    rows = jacobian.reshape(6, -1)
    assert oracle.relative_error(kernel, rows @ rows.T) < 1e-3


@functools.cache
def guaranteed():
    bayes = ctk.ConnectivityLaplace(classifier(), method="exact")
    problems.fit(bayes, TEXT[:70], LABELS[:70], validation_split=3 / 7)
    bayes.conformalize(TEXT[CAL], LABELS[CAL], verbose=0)
    return bayes


def test_held_out_text_is_split_off_recognised_and_monitored():
    bayes = guaranteed()
    on_tokens = ctk.ConnectivityLaplace(classifier(), method="exact")
    validation = tokens(TEXT[VAL]), LABELS[VAL]
    problems.fit(on_tokens, tokens(TEXT[TRAIN]), LABELS[TRAIN], validation_data=validation)
    np.testing.assert_allclose(
        *(each.predict(TEXT[NEW], verbose=0) for each in (bayes, on_tokens)), atol=1e-3
    )
    with pytest.raises(ValueError, match="fit"):
        on_tokens.conformalize(TEXT[TRAIN], LABELS[TRAIN], verbose=0)
    issued = ctk.Monitor(bayes, 0.8).predict(TEXT[NEW])
    np.testing.assert_array_equal(issued.set, bayes.predict_set(tokens(TEXT[NEW]), 0.8))


def test_files_and_pickles_keep_the_vocabulary(tmp_path):
    bayes = guaranteed()
    bayes.save(tmp_path / "a.keras")
    for loaded in keras.saving.load_model(tmp_path / "a.keras"), pickle.loads(pickle.dumps(bayes)):
        np.testing.assert_allclose(
            *(problems.variance(each, TEXT[NEW]) for each in (loaded, bayes)), rtol=1e-4
        )


def test_a_saved_model_takes_strings_without_keras_hub(tmp_path):
    bayes = guaranteed()
    bayes.export(tmp_path / "text", coverage=0.8, verbose=False)
    command = [sys.executable, "-c", SERVE, tmp_path / "text", *TEXT[NEW]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    got = np.array(done.stdout.strip("[]\n").split(","), float)
    np.testing.assert_allclose(got, bayes.predict(tokens(TEXT[NEW]), verbose=0).ravel(), atol=1e-4)


def test_flat_training_takes_strings_with_its_callbacks():
    model, twin = new_classifier(), new_classifier()
    twin.set_weights(model.get_weights())
    twin.preprocessor, histories = None, []
    for each, form in ((model, list), (twin, tokens)):
        flat = ctk.SharpnessAware(each, radius=0.1)
        flat.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True), jit_compile=False)
        callbacks = [ctk.AveragingCallback((form(TEXT[CAL]), LABELS[CAL]))]
        options = {"validation_split": 0.25, "shuffle": False, "callbacks": callbacks}
        logs = flat.fit(form(TEXT[TRAIN]), LABELS[TRAIN], 10, verbose=0, **options).history
        outputs = flat.predict(form(TEXT[NEW]), verbose=0), flat.predict_on_batch(form(TEXT[NEW]))
        histories.append([*logs["loss"], *logs["val_loss"], callbacks[0].loss, *np.ravel(outputs)])
    np.testing.assert_allclose(*histories, rtol=1e-4)


def test_training_on_tokens_takes_text_for_validation():
    ewc = ctk.EWC(classifier(), strength=1.0)
    loss = keras.losses.SparseCategoricalCrossentropy(True)
    ewc.compile(keras.optimizers.SGD(0.0), loss, run_eagerly=True)
    validation = TEXT[NEW], LABELS[NEW]
    logs = ewc.fit(tokens(TEXT[NEW]), LABELS[NEW], verbose=0, validation_data=validation).history
    np.testing.assert_allclose(logs["val_loss"], logs["loss"], 1e-5)


IMAGES = RNG.integers(0, 256, (46, 4, 4, 3)).astype("uint8")
PIXELS = (IMAGES.repeat(2, 1).repeat(2, 2) / 255 - 0.5).astype("float32")
CLASSES = np.arange(46) % 2


def new_image_classifier(interpolation="nearest"):
    converter = keras_hub.layers.ViTImageConverter(
        image_size=(8, 8), scale=1 / 255, offset=-0.5, interpolation=interpolation
    )
    preprocessor = keras_hub.models.ViTImageClassifierPreprocessor(converter)
    backbone = keras_hub.models.ViTBackbone((8, 8, 3), 4, 1, 1, 4, 4)
    model = keras_hub.models.ViTImageClassifier(backbone, 2, preprocessor)
    backbone.trainable = False
    return shaken(model)


def test_images_are_resized_and_scaled_exactly_once(tmp_path):
    model = new_image_classifier()
    wanted = oracle_variance(model, PIXELS[:20], PIXELS[40:])
    bayes = exact(model, IMAGES[:20], CLASSES[:20])
    bayes.save(tmp_path / "a.keras")
    for each in bayes, keras.saving.load_model(tmp_path / "a.keras"):
        for x in IMAGES[40:], tf.constant(IMAGES[40:], tf.float32):
            np.testing.assert_allclose(problems.variance(each, x), wanted, rtol=2e-3)

    probabilities = bayes.predict(IMAGES[40:], verbose=0)
    bayes.export(tmp_path / "served", verbose=False)
    module = tf.saved_model.load(tmp_path / "served")
    served = module.serve(IMAGES[40:].astype("float32"))
    np.testing.assert_allclose(served["probabilities"], probabilities, atol=1e-4)
    bayes.conformalize(IMAGES[20:40], CLASSES[20:40], verbose=0)
    issued = ctk.Monitor(bayes, 0.8).predict(IMAGES[40:])
    np.testing.assert_allclose(issued.prediction, probabilities, atol=1e-4)

    model.preprocessor = None
    np.testing.assert_allclose(problems.variance(bayes, PIXELS[40:]), wanted, rtol=2e-3)


def test_the_callback_measures_given_and_captured_images_alike():
    model = new_image_classifier()
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True), jit_compile=False)
    callbacks = [
        ctk.CSCallback(data, name=name, estimator="exact")
        for data, name in ((None, "captured"), (IMAGES[:8], "given"))
    ]
    callbacks.append(ctk.sharpness.Callback(ctk.sharpness.ntk_trace, estimator="exact"))
    logs = model.fit(IMAGES[:8], CLASSES[:8], verbose=0, callbacks=callbacks).history
    [(_, jacobian)] = oracle.linearise(model, PIXELS[:8], connectivity=False)
    np.testing.assert_allclose(logs["ntk_trace"], np.sum(jacobian**2) / 8, 1e-3)
    [(_, jacobian)] = oracle.linearise(model, PIXELS[:8])
    np.testing.assert_allclose([logs["captured"], logs["given"]], np.sum(jacobian**2) / 8, 1e-3)


def test_integer_pixels_are_not_rounded_and_a_mixture_needs_equal_preprocessors():
    models = [new_image_classifier(each) for each in ("bilinear", "bilinear", "nearest")]
    first, same, other = (exact(model, IMAGES[:20], CLASSES[:20]) for model in models)
    wanted = models[0](tf.image.resize(IMAGES[40:], (8, 8)) / 255 - 0.5)
    np.testing.assert_allclose(first.function_distribution(IMAGES[40:]).mean(), wanted, atol=1e-5)
    mixed, *each = (
        e.predict(IMAGES[40:], verbose=0) for e in (ctk.Mixture([first, same]), first, same)
    )
    np.testing.assert_allclose(mixed, np.mean(each, 0), atol=1e-5)
    with pytest.raises(ValueError, match="another preprocessor"):
        ctk.Mixture([first, other])


def test_tokenizers_are_compared_by_their_vocabularies():
    first, second = new_classifier(), new_classifier()
    first.preprocessor(TEXT[NEW])
    assert copying.same_preprocessor(first, second)
    second.preprocessor.tokenizer.set_vocabulary(VOCABULARY[::-1])
    assert not copying.same_preprocessor(first, second)


def test_an_ewc_from_0_2_0_takes_preprocessed_images():
    loaded = keras.saving.load_model(Path(__file__).parent / "format_2_ewc.keras")
    wanted = loaded.model(PIXELS[:4])
    np.testing.assert_allclose(loaded.predict(PIXELS[:4], verbose=0), wanted, atol=1e-5)


def test_a_posterior_from_0_2_0_keeps_its_answers_for_preprocessed_images():
    folder = Path(__file__).parent
    loaded, wanted = keras.saving.load_model(folder / "format_2.keras"), folder / "format_2.npz"
    with np.load(wanted) as saved:
        np.testing.assert_allclose(problems.variance(loaded, saved["x"]), saved["variance"], 1e-4)


LETTERS = ["<|endoftext|>", "!", *"abcd", "Ġ", "ab"]
SENTENCES = list(dict.fromkeys("".join(RNG.choice([*"acd "], 2 + n % 4)) + "a" for n in range(60)))


@problems.shared
def language_model():
    tokenizer = keras_hub.models.GPT2Tokenizer({e: n for n, e in enumerate(LETTERS)}, ["a b"])
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, LENGTH)
    backbone = keras_hub.models.GPT2Backbone(len(LETTERS), 1, 1, 4, 4, 0.0, LENGTH)
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor)
    backbone.enable_lora(1)
    return shaken(model)


def letters(sentences):
    """Returns the ids with a start and an end token, and which of them are not padding."""
    ids = np.zeros((len(sentences), LENGTH + 1), "int32")
    for row, each in zip(ids, sentences, strict=True):
        row[1 : len(each) + 1] = [LETTERS.index(letter) for letter in each.replace(" ", "Ġ")]
    return ids, np.arange(LENGTH + 1) < np.array([[len(each) + 2] for each in sentences])


def test_a_language_model_gets_its_labels_and_weights_from_its_preprocessor(tmp_path):
    model, (ids, real) = language_model(), letters(SENTENCES[:10])
    x = {"token_ids": ids[:, :-1], "padding_mask": real[:, :-1]}
    [(f, jacobian)] = oracle.linearise(model, x)
    g = oracle.curvature("categorical", f, jacobian, weight=real[:, 1:])
    wanted = oracle.output_covariance(jacobian, oracle.covariance(g, SCALE))
    exact(model, SENTENCES[:10]).save(tmp_path / "a.keras")
    got = problems.variance(keras.saving.load_model(tmp_path / "a.keras"), SENTENCES[:10])
    assert (
        oracle.relative_error(got[real[:, 1:]], np.einsum("ntkk->ntk", wanted)[real[:, 1:]]) < 2e-3
    )
    with pytest.raises(ValueError, match="would drop your `sample_weight`"):
        exact(model, SENTENCES[:10], sample_weight=np.ones(10))
    sharpness = (
        ctk.connectivity_sharpness(model, e, estimator="exact") for e in (SENTENCES[:10], x)
    )
    np.testing.assert_allclose(*(each.value for each in sharpness), rtol=1e-5)


def test_the_manuals_choice_among_answers_and_its_export(tmp_path):
    page = (Path(__file__).parents[2] / "docs/pretrained.md").read_text("utf-8")
    lm, prompts, choices = language_model(), SENTENCES[:30], np.arange(30) % 3
    names = {"ctk": ctk, "lm": lm, "answer_tokens": "bcd", "prompts": prompts, "choices": choices}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    bayes, x = names["bayes"], names["x"]
    wanted = lm(x).numpy()[np.arange(30), list(map(len, prompts)), 3:6]
    np.testing.assert_allclose(bayes.function_distribution(x).mean(), wanted, atol=1e-4)

    assert x["padding_mask"].dtype == tf.bool
    bayes.export(tmp_path, verbose=False)
    module = tf.saved_model.load(tmp_path)
    served = module.signatures["serving_default"](**x)
    np.testing.assert_allclose(served["probabilities"], bayes.predict(x, verbose=0), atol=1e-3)


def test_familiarity_reads_the_mean_of_the_real_tokens():
    model = classifier()
    bayes = exact(model, TEXT[TRAIN], LABELS[TRAIN], validation_data=(TEXT[VAL], LABELS[VAL]))
    [reference], x = bayes._fitted().familiarity.references, tokens(TEXT[VAL])
    states, real = model.backbone(x)["sequence_output"].numpy(), x["padding_mask"][..., None]
    scaled = (states * real).sum(1) / real.sum(1) / reference.summary.scale
    np.testing.assert_allclose(reference.summary.mean, scaled.clip(-1, 1).mean(0), atol=1e-3)


def test_the_tutorial_from_a_folder(tmp_path, monkeypatch):
    model = new_classifier()
    fresh = keras_hub.models.BertBackbone.from_config(model.backbone.get_config())
    fresh.save_to_preset(tmp_path / "preset")
    model.preprocessor.tokenizer.save_to_preset(tmp_path / "preset")
    pd.DataFrame({"text": TEXT, "label": np.array(["no", "yes"])[LABELS]}).to_csv(
        tmp_path / "a.csv"
    )
    options = ["--preset", tmp_path / "preset", "--count", 30, "--length", LENGTH]
    monkeypatch.setattr(sys, "argv", list(map(str, ["", tmp_path / "a.csv", *options])))
    found = runpy.run_path(Path(__file__).parents[2] / "examples/text_classifier.py")
    np.testing.assert_array_equal(found["sets"], found["fast"].predict_set(found["test"][0], 0.9))
