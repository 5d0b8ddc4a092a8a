"""Timing two things side by side, and measuring memory."""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def timed(functions, repeats):
    """For each function the seconds of a first call, which compiles, and then of later ones.

    The functions take turns, so that a slow spell of the machine falls on all of them.
    """
    return np.array([[seconds(each) for each in functions] for _ in range(repeats + 1)]).T


def spread(values):
    """The median, the least and the most."""
    return [float(f"{value:.3g}") for value in np.quantile(values, [0.5, 0, 1])]


def compared(ours, baseline, **more):
    """A row of the results, from two lists as `timed` gives them."""
    later, theirs = np.array(ours[1:]), np.array(baseline[1:])
    ratios = later / (theirs if len(theirs) == len(later) else np.median(theirs))
    return {
        "ours_over_baseline": spread(ratios),
        "seconds": spread(later),
        "baseline_seconds": spread(theirs),
        "compile_seconds": round(float(ours[0] - np.median(later)), 2),
        "repeats": [len(later), len(theirs)],
        **more,
    }


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_gib():
    """The most resident memory that this process has had. Linux only."""
    return round(_status("VmHWM") / 2**30, 2)


def memory_growth(function):
    """By how many bytes the process's resident memory rises during the call. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _status("VmRSS")
    function()
    return _status("VmHWM") - before
