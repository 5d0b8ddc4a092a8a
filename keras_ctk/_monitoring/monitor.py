"""The monitor that users hold. Its examples continue the example of `ConnectivityLaplace`."""

import collections
import itertools
import threading
import zipfile
from typing import Any, Self

import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Array, Verbose
from keras_ctk._data.arrays import as_batch
from keras_ctk._data.fingerprint import digest
from keras_ctk._data.names import keys_of
from keras_ctk._data.preprocessing import Preprocessed
from keras_ctk._labelling import labels_by_head
from keras_ctk._monitoring import records
from keras_ctk._monitoring.outputs import Output, Pending
from keras_ctk._monitoring.overlap import largest_rises
from keras_ctk._monitoring.results import Issued, Status
from keras_ctk._monitoring.signals import estimated_accuracy, input_scores
from keras_ctk._monitoring.stream import Settings, Stream
from keras_ctk._network.masks import unmarked_padding
from keras_ctk._network.model_structure import first_rows
from keras_ctk._prediction.summaries import Predict
from keras_ctk._saving import file_format
from keras_ctk._saving.stored_state import snapshot_weights
from keras_ctk._wrappers.deciding import Deciding
from keras_ctk._wrappers.inputs import Inputs

_MOST_PENDING_BYTES = 2**30
Entry = tuple[str, bytes]
"""The layout and the record of an example that waits for labels."""


class Monitor:
    """Keeps the coverage of a deployed model while its data drifts, and raises alarms.

    It starts from the thresholds of `conformalize`, and moves them as labels arrive. Over the
    labels that arrive, the coverage then holds in the long run on any stream. Each column or step
    of a regression has its own threshold. The monitor keeps the model as it is now, never changes
    it, and holds no input. Several threads may call it.

    Args:
        bayes: A wrapper, `Mixture` or `Distilled` that has been conformalized.
        coverage: The share of the labels that intervals or sets should hold.
        false_alarm: The most that the chance of each alarm ever being raised may be, if the
            examples are exchangeable. You may look at the alarms after every example.
        stride: The alarms use one example in so many. Overlapping windows of one series are
            recognised without it. Set it if nearby examples share data in another way.
        max_pending: How many examples may wait for labels. Beyond that number, or beyond 1 GiB,
            the oldest are dropped.
        seed: Seeds the alarms' tie-breaking.

    Raises:
        TypeError: If `bayes` is not one of those models.
        RuntimeError: If it has not been conformalized.
        ValueError: If an argument is out of range, or `conformalize` had too few examples.

    Example:
        With `bayes` and the data from the example of `ConnectivityLaplace`:

        >>> bayes.conformalize(x_cal, y_cal)
        >>> monitor = ctk.Monitor(bayes, coverage=0.9)
        >>> issued = monitor.predict(x_test)
        >>> monitor.observe(issued.ids, y_test)
        >>> round(monitor.status().coverage, 1), monitor.status().error_alarm
        (0.9, False)
    """

    def __init__(
        self,
        bayes: Any,
        coverage: float = 0.9,
        *,
        false_alarm: float = 0.01,
        stride: int = 1,
        max_pending: int = 100_000,
        seed: int = 0,
    ) -> None:
        if not isinstance(bayes, Deciding):
            raise TypeError(
                "`bayes` must be a `ConnectivityLaplace`, `LinearizedLaplace`, `Mixture` or "
                f"`Distilled`; got a {type(bayes).__name__}."
            )
        self._settings = Settings(
            arguments.fraction("coverage", coverage),
            arguments.fraction("false_alarm", false_alarm),
            arguments.whole("stride", stride),
            arguments.whole("max_pending", max_pending),
            arguments.whole("seed", seed, minimum=0),
        )
        self._fitted = fitted = bayes._fitted().with_aggregate_familiarity()
        self._scores, ensemble = fitted.decisions.required_scores("A `Monitor`"), fitted.ensemble
        for head, likelihood in zip(ensemble.signature.heads, ensemble.likelihoods, strict=True):
            if head.lost_mask and likelihood.ignore_class is None:
                remedy = "A `Monitor` takes no sample weights, so it needs `ignore_class`."
                raise unmarked_padding(f"the output {head.name!r}", head.lost_mask, remedy)
        heads = ensemble.signature.heads, ensemble.families, ensemble.likelihoods
        declared = getattr(ensemble.signature.model, "outputs", None) or itertools.repeat(None)
        scores = (each.positions for each in self._scores.heads)
        self._outputs = list(map(Output, *heads, scores, declared))
        columns = [each.columns() for each in self._outputs]
        self._ends = list(itertools.pairwise(np.cumsum([0, *map(len, columns)])))
        self._limits = [each.limits for each in self._outputs for _ in each.columns()]
        flat = list(itertools.chain(*columns))
        self._stream = Stream.start(flat, self._limits, 1 + bool(fitted.familiarity), coverage)
        self._pending: collections.OrderedDict[int | str, Entry] = collections.OrderedDict()
        self._longest, self._lock = 1, threading.Lock()
        probe = Inputs(fitted, Preprocessed([(first_rows(ensemble.signature.probe, 1),)]))
        self._like = tf.nest.map_structure(
            lambda _: 0, self._issue(self._stream, *self._batches(probe)[0])[1]
        )

    def predict(
        self,
        x: Any,
        ids: Any = None,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> Issued:
        """Predicts at the present thresholds, and keeps what it needs to judge the labels.

        Args:
            x: The inputs, in order of time and in any form that `fit` takes.
            ids: A name for each example, such as a number, a string or a date. By default they
                are counted from 0.
            batch_size: The most examples to compute on at once. Defaults to 512, or fewer if
                memory requires it.
            steps: How many batches to read. Data that never ends needs it.
            verbose: 0 for no progress bar. By default one appears after two seconds.

        Returns:
            An `Issued` of NumPy arrays, in the shapes and structure of the model's outputs.

        Raises:
            ValueError: If the model cannot take `x`, or an id is repeated or is still waiting
                for its labels. The monitor is then unchanged.

        Example:
            >>> bayes.conformalize(x_cal, y_cal)
            >>> issued = ctk.Monitor(bayes).predict(x_test[:2], ids=["a", "b"])
            >>> issued.ids, issued.lower.shape
            (['a', 'b'], (2, 1))
        """
        keys = None if ids is None else keys_of("ids", ids)
        inputs = Inputs(self._fitted, x, batch_size, steps, verbose)
        batches = self._batches(inputs)
        if len({str(shapes) for _, shapes, _ in batches}) > 1:
            raise ValueError(
                "The outputs differ in length from batch to batch, so they cannot be returned as "
                "one array. Pad the inputs to one length, or predict one batch at a time."
            )
        with self._lock:
            stream, regions, entries = self._stream, [], list[Entry]()
            for batch in batches:
                found, kept, stream = self._issue(stream, *batch)
                regions.append(found)
                entries += zip(itertools.repeat(records.layout_of(kept)), records.packed(kept))
            ids = np.arange(self._stream.predicted, stream.predicted) if ids is None else ids
            keys = keys_of("ids", ids) if keys is None else keys
            _check_keys(keys, len(entries))
            if taken := [key for key in keys if key in self._pending]:
                raise ValueError(
                    f"The id {taken[0]} is still waiting for its labels. Give each example an id "
                    "of its own."
                )
            longest = max(self._longest, len(entries[0][1]))
            room = min(self._settings.max_pending, max(_MOST_PENDING_BYTES // longest, 1))
            dropped = max(len(self._pending) + len(entries) - room, 0)
            self._stream, self._longest = stream._replace(expired=stream.expired + dropped), longest
            self._pending.update(zip(keys, entries, strict=True))
            for _ in range(dropped):
                self._pending.popitem(last=False)
        heads = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *regions)
        names = "prediction", "lower", "upper", "set"
        return Issued(ids, *(inputs.pack([head.get(name) for head in heads]) for name in names))

    def observe(self, ids: Any, y: Any) -> None:
        """Takes labels, at any time and in any order, and moves the thresholds.

        Each label is judged against what was issued for it. NaN marks a label that is not known
        yet, such as a later step of a forecast. The example then waits for the rest. A row that
        brings a new label may repeat earlier ones, which do not count again.

        Args:
            ids: The ids of examples that wait for labels.
            y: Their labels, in any form that `fit` takes as `y`.

        Raises:
            ValueError: If an id is unknown, dropped or repeated, or the labels do not suit the
                model. The monitor is then unchanged.

        Example:
            >>> bayes.conformalize(x_cal, y_cal)
            >>> monitor = ctk.Monitor(bayes)
            >>> issued = monitor.predict(x_test[:3])
            >>> monitor.observe([2, 0], y_test[[2, 0]])
            >>> monitor.status().pending
            1
        """
        keys, heads = keys_of("ids", ids), self._fitted.ensemble.signature.heads
        if not keys and not np.size(y):
            return
        _check_keys(keys, len(keys))
        ys = labels_by_head(as_batch(np.zeros(len(keys)), y, None, 1), heads)
        with self._lock:
            if unknown := [key for key in keys if key not in self._pending]:
                raise ValueError(
                    f"The id {unknown[0]} is not waiting for labels: it was never predicted, has "
                    f"all its labels already, or is one of the {self._stream.expired:,} that were "
                    "dropped under `max_pending`. Leave it out."
                )
            stream, changed = self._stream, dict[int | str, Entry | None]()
            for layout, run in itertools.groupby(keys, lambda key: self._pending[key][0]):
                own = list(run)
                labels = [each[len(changed) : len(changed) + len(own)] for each in ys]
                stream, left = self._judge(stream, layout, own, labels)
                changed |= dict(zip(own, left, strict=True))
            self._stream = stream
            for key, entry in changed.items():
                if entry:
                    self._pending[key] = entry
                else:
                    del self._pending[key]

    def status(self) -> Status:
        """Returns the coverage, the alarms and the thresholds as they are now.

        An alarm stays raised. Start a new monitor once you have dealt with its cause.

        Returns:
            A `Status`.

        Example:
            >>> bayes.conformalize(x_cal, y_cal)
            >>> ctk.Monitor(bayes).status().to_dict()["input_alarm"]
            False
        """
        with self._lock:
            stream, pending = self._stream, len(self._pending)
        means, (inputs, errors) = stream.means(), stream.evidence()
        limit, pairs = 1 / self._settings.false_alarm, zip(self._outputs, self._ends, strict=True)
        thresholds = [each.thresholds(stream.trackers[slice(*ends)]) for each, ends in pairs]
        figures: list[Any] = [stream.predicted, pending, stream.expired]
        figures += [*means["coverage"], *means["width"], inputs >= limit, inputs]
        figures += [errors >= limit, errors, float(np.minimum(means["accuracy"][1], 1))]
        figures.append(self._fitted.ensemble.signature.pack(thresholds))
        return Status(*figures)

    def save(self, filepath: Any) -> None:
        """Writes the whole state, with the predictions and ids that wait for labels.

        If it fails, any earlier file stays as it was. The model is not in the file.

        Args:
            filepath: The file to write, with any ending.

        Example:
            >>> bayes.conformalize(x_cal, y_cal)
            >>> ctk.Monitor(bayes).save("monitor.npz")
        """
        with self._lock:
            stream, pending, longest = self._stream, dict(self._pending), self._longest
        layouts = {layout: n for n, layout in enumerate({each: 0 for each, _ in pending.values()})}
        arrays = {
            "ids": file_format.as_bytes(list(pending)),
            "layouts": file_format.as_bytes(list(layouts)),
            "sizes": np.array([(layouts[k], len(record)) for k, record in pending.values()], int),
            "records": np.frombuffer(b"".join(record for _, record in pending.values()), np.uint8),
        }
        facts = {"settings": self._settings._asdict(), "model": self._model(), "longest": longest}
        store: dict[str, Any] = {}
        file_format.write(store, "Monitor", facts, stream=stream.to_arrays(), pending=arrays)
        with file_format.replacing(filepath) as path, open(path, "wb") as file:
            np.savez(file, **store)

    @classmethod
    def load(cls, filepath: Any, bayes: Any) -> Self:
        """Returns a monitor that gives the answers that the saved one would have given.

        Args:
            filepath: A file that `save` wrote.
            bayes: The model that was monitored, or a loaded copy of it.

        Returns:
            The `Monitor`.

        Raises:
            ValueError: If the file is damaged, or `bayes` has other weights or conformal scores.

        Example:
            >>> bayes.conformalize(x_cal, y_cal)
            >>> ctk.Monitor(bayes).save("monitor.npz")
            >>> ctk.Monitor.load("monitor.npz", bayes).status().predicted
            0
        """
        with open(filepath, "rb") as file:
            try:
                store = np.lib.npyio.NpzFile(file)
            except (zipfile.BadZipFile, NotImplementedError) as error:
                raise ValueError(
                    f"{filepath} is damaged, or `Monitor.save` did not write it. Load another copy."
                ) from error
            facts, groups = file_format.read(store, "Monitor")
        monitor, arrays = cls(bayes, **facts["settings"]), groups["pending"]
        if facts["model"] != monitor._model():
            raise ValueError(
                "The file is the monitor of another model: `bayes` has other weights or other "
                "conformal scores. Pass the model that was monitored, or start a new `Monitor`."
            )
        monitor._stream = monitor._stream.from_arrays(file_format.numbered(groups["stream"]))
        keys, layouts = (file_format.from_bytes(arrays[name]) for name in ("ids", "layouts"))
        monitor._longest, start = facts["longest"], 0
        for key, (layout, size) in zip(keys, arrays["sizes"].tolist(), strict=True):
            monitor._pending[key] = (
                layouts[layout],
                arrays["records"][start : start + size].tobytes(),
            )
            start += size
        return monitor

    def _model(self) -> int:
        weights = [snapshot_weights(each.signature) for each in self._fitted.ensemble.members]
        scores = [np.sort(each.positions, None) for each in self._scores.heads]
        return digest([weights, scores])

    def _batches(self, inputs: Inputs) -> list[Any]:
        """Returns each batch's predictions, its outputs' shapes, and what its inputs show."""
        ensemble, found = self._fitted.ensemble, []
        for batch, results in inputs.stream(Predict(features=bool(self._fitted.familiarity))):
            predictions = tf.nest.map_structure(np.asarray, ensemble.mix(results))
            signals = *input_scores(self._fitted.familiarity, predictions), largest_rises(batch.x)
            found.append((predictions, ensemble.signature.output_shapes(batch.x), signals))
        return found

    def _issue(self, stream: Stream, predictions: Any, shapes: Any, signals: Any) -> Any:
        """Returns each head's answer, the record to keep, and the stream after this batch."""
        scores, trust, rises = signals
        answers, kept, widths, count = [], [], [], len(scores)
        for output, ends, p, shape in zip(
            self._outputs, self._ends, predictions, shapes, strict=True
        ):
            region, pending, width = output.issue(p, shape, stream.trackers[slice(*ends)])
            answers.append(region | {"prediction": p.mean})
            kept.append((pending, np.tile(np.array(shape, int), (count, 1))))
            widths.append(width)
        figures, families = {"width": np.mean(widths, 0)}, self._fitted.ensemble.families
        if any(each.classifies for each in families):
            figures["accuracy"] = estimated_accuracy(families, predictions, trust)
        after = stream.after_inputs(scores, rises, figures, self._settings)
        return answers, (stream.predicted + np.arange(count), kept), after

    def _judge(
        self, stream: Stream, layout: str, keys: list[int | str], ys: list[Array]
    ) -> tuple[Stream, list[Entry | None]]:
        """Returns the stream after these labels, and each example's entry if it still waits."""
        numbers, kept = records.unpacked([self._pending[k][1] for k in keys], layout, self._like)
        columns, rest = [], list[tuple[Pending, Array]]()
        has_labels, has_new, waits = np.zeros((3, len(keys)), bool)
        for output, (pending, shapes), y in zip(self._outputs, kept, ys, strict=True):
            labels, waiting, given = output.judge(pending, tuple(shapes[0].tolist()), y)
            columns += labels
            rest.append((pending._replace(waiting=waiting), shapes))
            has_labels |= (given & (pending.prediction.mask > 0)).any((1, 2))
            has_new |= (given & pending.waiting).any((1, 2))
            waits |= waiting.any((1, 2))
        if len(repeated := np.flatnonzero(has_labels & ~has_new)):
            raise ValueError(
                f"The id {keys[repeated[0]]} has had all of these labels already. Leave it out "
                "until it has a new one."
            )
        left: list[Entry | None] = [None] * len(keys)
        if waits.any():
            pairs = zip(records.packed((numbers, rest)), waits, strict=True)
            left = [(layout, record) if still else None for record, still in pairs]
        return stream.after_labels(columns, numbers, self._limits, self._settings), left


def _check_keys(keys: list[int | str], count: int) -> None:
    if len(keys) != count:
        raise ValueError(f"There are {len(keys):,} `ids` for {count:,} examples. Give each one id.")
    if len(set(keys)) < count:
        [(key, times)] = collections.Counter(keys).most_common(1)
        raise ValueError(f"The id {key} is in `ids` {times} times. Give each example once.")
