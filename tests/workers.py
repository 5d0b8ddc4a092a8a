"""Runs a module's function on two workers on loopback, in a network namespace of its own.

The function takes the strategy, the worker's number and a folder, and returns JSON.
"""

import fcntl
import json
import os
import runpy
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

ISOLATED = ["unshare", "--map-root-user", "--net"]


def can_isolate():
    """Workers listen on every interface, so they only run where loopback is the only one."""
    return shutil.which("unshare") and not subprocess.run([*ISOLATED, "true"]).returncode


def on_two_workers(path, function, folder):
    subprocess.run([*ISOLATED, sys.executable, __file__, path, function, folder], check=True)
    return [json.loads(Path(folder, f"{index}.json").read_text()) for index in range(2)]


def launch(*arguments):
    set_flags, up = 0x8914, 0x1
    with socket.socket() as probe:
        fcntl.ioctl(probe, set_flags, struct.pack("16sH22x", b"lo", up))
    cluster, workers = {"worker": ["127.0.0.1:23456", "127.0.0.1:23457"]}, []
    for index in range(2):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        command = [sys.executable, __file__, *arguments, str(index)]
        workers.append(subprocess.Popen(command, env=environment | {"TF_CONFIG": config}))
    try:
        sys.exit(any([worker.wait(900) for worker in workers]))  # noqa: C419
    finally:
        for worker in workers:
            worker.kill()


def work(path, function, folder, index):
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    sys.path.append(os.getcwd())  # For a module that imports from the repository's root.
    found = runpy.run_path(path)[function](strategy, int(index), Path(folder))
    Path(folder, f"{index}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    (work if sys.argv[4:] else launch)(*sys.argv[1:])
