"""One process, in a network namespace, that starts a Ray cluster and runs the bodies of tests against it."""

import contextlib
import functools
import importlib
import inspect
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import pytest

from helpers import isolation
from helpers.optional import unavailable

CPUS = 2
# At Ray's usual niceness of 15, workers starve beside other tests.
SETTINGS = {"OMP_NUM_THREADS": "1", "RAY_worker_niceness": "0"}


class Host:
    def __init__(self):
        # Ray's sockets need a short path, and it may leave a token in the home folder.
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
        own = dict.fromkeys(("RAY_TMPDIR", "HOME", "TMPDIR"), str(self.folder))
        path = os.pathsep.join(entry for entry in sys.path if entry)
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                isolation.isolated(sys.executable, "-u", __file__, str(theirs.fileno())),
                pass_fds=[theirs.fileno()],
                env=os.environ | own | {"PYTHONPATH": path, **SETTINGS},
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        self.connection = Connection(ours.detach())
        self.connection.recv()  # It is inside.
        self.held = os.open(f"/proc/{self.process.pid}/ns/net", os.O_RDONLY)  # Or the namespace's number is reused.
        self.namespace = namespace_of(self.process.pid)
        assert self.namespace != namespace_of(os.getpid())
        self.busy = False

    def run(self, *call):
        assert not self.busy, "an earlier test has not ended"
        self.busy = True
        self.connection.send(call)
        outcome, text = self.connection.recv()
        self.busy = False
        if outcome == "skipped":
            pytest.skip(text)
        if outcome == "failed":
            pytest.fail(text, pytrace=False)

    def close(self):
        self.connection.close()
        if not self.busy:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
        # Ray's processes may be orphans by now. Only what the host started is in its namespace.
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if namespace_of(process.pid) == self.namespace:
                    process.kill()
        self.process.wait()
        os.close(self.held)
        shutil.rmtree(self.folder, ignore_errors=True)


def namespace_of(pid):
    return os.readlink(f"/proc/{pid}/ns/net")


def on_cluster(body):
    """Makes a test whose body runs in the host. It may take `tmp_path`, `monkeypatch` and parameters."""
    names = inspect.signature(body).parameters

    @functools.wraps(body)
    def test(host, **arguments):
        host.run(body.__module__, body.__name__, arguments)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    outer = [inspect.Parameter(name, kind) for name in ("host", *names) if name != "monkeypatch"]
    test.__signature__ = inspect.Signature(outer)
    return test


@contextlib.contextmanager
def far_node(hidden):
    """A second node, with one CPU, for which the folder `hidden` is an empty one of its own. Yields what kills it."""
    import ray

    from helpers.cluster_envs import wait_until

    if subprocess.run(["unshare", "-m", "mount", "-t", "tmpfs", "none", hidden], capture_output=True).returncode:
        unavailable("no mount namespace can be made")
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats", "--num-cpus=1"]
    start += [f"--address={ray.get_runtime_context().gcs_address}", f"--object-store-memory={100 << 20}"]
    hide = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden]
    node = psutil.Popen([*hide, *start], env=os.environ | {"FAR": "1"}, stdout=subprocess.DEVNULL)

    def kill():
        if node.poll() is None:
            for process in [node, *node.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            node.wait()

    try:
        wait_until(lambda: ray.cluster_resources()["CPU"] > CPUS)
        yield kill
    finally:
        kill()


def serve(connection):
    isolation.require_isolation()
    connection.send(None)
    import ray

    # A node that refuses connections is given up within two seconds. One that is merely slow keeps the usual timeout.
    checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 3}
    sizes = {"num_cpus": CPUS, "num_gpus": 1, "resources": {"licence": 1}, "object_store_memory": 200 << 20}
    ray.init("local", include_dashboard=False, _system_config=checks, **sizes)
    with contextlib.suppress(EOFError):
        while True:
            module, name, arguments = connection.recv()
            try:
                body = getattr(importlib.import_module(module), name).__wrapped__
                with pytest.MonkeyPatch.context() as patches:
                    wants = "monkeypatch" in inspect.signature(body).parameters
                    body(**arguments, **({"monkeypatch": patches} if wants else {}))
                connection.send(("passed", ""))
            except pytest.skip.Exception as reason:
                connection.send(("skipped", str(reason)))
            except BaseException:
                connection.send(("failed", traceback.format_exc()))
    ray.shutdown()


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
