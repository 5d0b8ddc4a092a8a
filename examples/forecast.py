"""Forecast a week of trading volume, with a band over the week and an interval for its total."""

import command_line
import keras
import matplotlib.pyplot as plt
import numpy as np
from matplotlib import cbook

import keras_ctk as ctk

args = command_line.parse(__doc__, __file__)

# [start:train]
volume = cbook.get_sample_data("goog.npz")["price_data"]["volume"] / 1e6
windows = np.lib.stride_tricks.sliding_window_view(volume, 20 + 5).astype("float32")
usual = windows[:, :20].mean(1, keepdims=True)
x, y = np.log(windows[:, :20] / usual), windows[:, 20:] / usual

# In order of time, and five days apart, so that no two parts share a label.
train, validation, calibration, test = (
    slice(start, stop) for start, stop in ((0, 450), (455, 600), (605, 800), (805, None))
)

keras.utils.set_random_seed(0)
hidden = keras.layers.Dense(16, "tanh", kernel_regularizer=keras.regularizers.L2(0.01))
model = keras.Sequential([keras.Input((20,)), hidden, keras.layers.Dense(5)])
model.compile(keras.optimizers.Adam(0.003), "mse")
model.fit(x[train], y[train], epochs=20 if args.quick else 100, verbose=0)

bayes = ctk.ConnectivityLaplace(model)
bayes.fit(x[train], y[train], validation_data=(x[validation], y[validation]), verbose=0)
print(f"σ for each day ({bayes.report.noise}):", bayes.report.noise_scale.round(2))
# [end:train]

# [start:band]
bayes.conformalize(x[calibration], y[calibration], verbose=0)
bands = {}
for name, joint in (("each day", False), ("the whole week", True)):
    lower, upper = bands[name] = bayes.predict_interval(x[test], 0.9, joint=joint)
    inside = (lower <= y[test]) & (y[test] <= upper)
    print(f"90% for {name}: holds {inside.mean():.0%} of days, {inside.all(1).mean():.0%} of weeks")
# [end:band]

# [start:total]
week = bayes.predict_distribution(x[test], covariance="outputs")
total, covariance = week.mean().numpy().sum(1), week.covariance().numpy()
reaches = {
    "independent days": 1.645 * np.sqrt(np.trace(covariance, axis1=1, axis2=2)),
    "correlated days": 1.645 * np.sqrt(covariance.sum((1, 2))),
}
for name, reach in reaches.items():
    covered = np.abs(y[test].sum(1) - total) <= reach
    print(f"90% for the total, with {name}: holds {covered.mean():.0%}")
# [end:total]

# [start:monitor]
monitor, labels = ctk.Monitor(bayes, coverage=0.9), y[test]
for today in range(len(labels)):
    monitor.predict(x[test][today : today + 1])  # It returns `lower` and `upper` for five days.

    # Today's volume is known in the evening. It is one label of each of the last five forecasts.
    made = np.arange(max(today - 4, 0), today + 1)
    is_known = made[:, None] + np.arange(5) <= today
    monitor.observe(made, np.where(is_known, labels[made], np.nan))

status = monitor.status()
fixed_width = np.mean(bands["each day"][1] - bands["each day"][0])
print(f"Monitored: holds {status.coverage:.0%} of days, {status.width:.2f} wide", end="")
print(f" against {fixed_width:.2f}; alarms {status.input_alarm}, {status.error_alarm}")
# [end:monitor]

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
unit, days = usual[test, 0], np.arange(1, 6)
for (name, (lower, upper)), alpha in zip(bands.items(), (0.35, 0.15), strict=True):
    ends = unit[-1] * lower[-1], unit[-1] * upper[-1]
    left.fill_between(days, *ends, color="C0", alpha=alpha, linewidth=0, label=f"90% for {name}")
left.plot(days, unit[-1] * week.mean()[-1], label="forecast")
left.plot(np.arange(-19, 6), windows[-1], "k.-", linewidth=0.7, label="traded")
left.set(title="The last week", xlabel="trading day", ylabel="millions of shares")
weeks = np.arange(len(total))[::5]
ends = ((unit * (total + sign * reaches["correlated days"]))[weeks] for sign in (-1, 1))
right.fill_between(weeks // 5, *ends, alpha=0.3, linewidth=0, label="90% interval")
right.plot(weeks // 5, (unit * total)[weeks], label="forecast")
right.plot(weeks // 5, windows[test, 20:].sum(1)[weeks], "k.", label="traded")
right.set(title="Each week's total", xlabel="test week")
for ax in (left, right):
    ax.legend(fontsize="small")
figure.savefig(args.figure, dpi=100)
