"""The time and memory of posteriors of language models. Their weights and tokens are random."""

import keras
import keras_hub
import numpy as np
from keras import ops

import keras_ctk as ctk
from benchmarks.shared import images
from benchmarks.shared.timing import memory_growth, peak_gib, seconds


def _prompts(count, length, vocabulary, rng):
    tokens = rng.integers(vocabulary, size=(count, length), dtype="int32")
    return {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}


def four_answers():
    """GPT-2's smallest size with LoRA, read as in the manual, on prompts of 32 tokens."""
    rng, backbone = (
        np.random.default_rng(0),
        keras_hub.models.GPT2Backbone(50257, 12, 12, 768, 3072),
    )
    backbone.enable_lora(4)
    for weight in backbone.trainable_weights:
        weight.assign(weight + 0.01 * rng.standard_normal(weight.shape, "float32"))
    inputs = backbone.input
    last = ops.sum(ops.cast(inputs["padding_mask"], "int32"), axis=1) - 1
    hidden = ops.take_along_axis(backbone(inputs), last[:, None, None], axis=1)[:, 0]
    logits = backbone.token_embedding(hidden, reverse=True)
    chooser = keras.Model(inputs, ops.take(logits, [32, 33, 34, 35], axis=1))
    chooser.compile(loss=images.CROSS_ENTROPY)
    train, held = ((_prompts(n, 32, 50257, rng), rng.integers(4, size=n)) for n in (32, 16))
    bayes = ctk.ConnectivityLaplace(chooser)
    took = seconds(lambda: bayes.fit(*train, validation_data=held, verbose=0))
    bayes.predict(_prompts(8, 32, 50257, rng), verbose=0)
    found = {"weights": chooser.count_params(), "uncertain_weights": bayes.report.num_weights}
    return found | {"fit_seconds": round(took), "peak_gib": peak_gib()}


def vocabulary(classes, length=64, budget=2**30):
    """A GPT-2 of width 32 with LoRA, and a prediction over the vocabulary at each position."""
    rng, backbone = np.random.default_rng(0), keras_hub.models.GPT2Backbone(classes, 2, 2, 32, 64)
    backbone.enable_lora(2)
    for weight in backbone.weights:
        weight.assign(weight + 0.3 * rng.standard_normal(weight.shape, "float32"))
    logits = backbone.token_embedding(backbone(backbone.input), reverse=True)
    model = keras.Model(backbone.input, logits)
    model.compile(loss=images.CROSS_ENTROPY)

    def data(count):
        x = _prompts(count, length, classes, rng)
        rows = [model({k: v[[n]] for k, v in x.items()})[0].numpy() for n in range(count)]
        return x, np.array([(f / 1.5 + rng.gumbel(size=f.shape)).argmax(-1) for f in rows])

    train, held, calibration, (x, _) = map(data, (16, 4, 4, 4))
    bayes, found = ctk.ConnectivityLaplace(model, memory_budget=budget), {}
    plan = bayes.plan(*train, validation_data=held)
    calls = {
        "fit": lambda: bayes.fit(*train, validation_data=held, verbose=0),
        "conformalize": lambda: bayes.conformalize(*calibration, verbose=0),
        "predict": lambda: bayes.predict(x, verbose=0),
        "uncertainty": lambda: bayes.uncertainty(x, verbose=0),
        "predict_set": lambda: bayes.predict_set(x, 0.9, verbose=0),
        "predict_top_k": lambda: bayes.predict_top_k(x, verbose=0),
    }
    grown = memory_growth(lambda: found.update({k: round(seconds(f), 1) for k, f in calls.items()}))
    planned = {"fit": plan.seconds, "predict": 4 * plan.seconds_per_prediction}
    return {
        "seconds": found,
        "planned_seconds": {name: round(value, 1) for name, value in planned.items()},
        "gib": round(grown / 2**30, 2),
        "planned_gib": round(plan.memory / 2**30, 2),
        "temperature": round(bayes.report.temperature, 2),
    }
