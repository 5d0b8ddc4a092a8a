"""A posterior in a few lines of text."""

import tensorflow as tf

from keras_ctk._base.arguments import size_in_words
from keras_ctk._base.results import as_text
from keras_ctk._posterior.fitted import Fitted
from keras_ctk._posterior.report import in_brief

_TUNED = {True: "on validation data", False: "no", None: "not recorded in its file"}


def summary_lines(fitted: Fitted) -> list[str]:
    report, ensemble = fitted.report, fitted.ensemble
    methods, samples, sizes = zip(*(each.description() for each in ensemble.members), strict=True)
    classifies = any(family.classifies for family in ensemble.families)
    known = fitted.familiarity
    rows = {
        "Method": ", ".join(methods) + f" ({sum(samples)} samples)" * any(samples),
        "Converged": None if report.converged else f"no; the residual is {report.residual:.2g}",
        "Likelihood": report.likelihood,
        "Uncertain weights": f"{report.num_weights:,}",
        "Variables": in_brief(report.variables),
        "Memory": size_in_words(sum(sizes)),
        "Prior scale": report.prior_scale,
        "Spread": report.spread,
        "Noise scale": report.noise_scale,
        "Noise": report.noise,
        "Noise shape": report.noise_shape,
        "Temperature": report.temperature if classifies else None,
        "Tuned": _TUNED[report.tuned],
        "Conformal scores": f"{report.num_conformal:,} examples"
        if report.num_conformal
        else "out of date; call `conformalize`"
        if fitted.guarantee_ended
        else "none; intervals and sets carry no guarantee",
        "Familiarity": f"from {known.count:,} examples" if known else "not available",
    }
    shown = {k: v for k, v in rows.items() if any(e is not None for e in tf.nest.flatten(v))}
    return [f"  {name:<19}{as_text(value)}" for name, value in shown.items()]
