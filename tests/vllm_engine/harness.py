"""Real vLLM engines and servers on the CPU, each in a process of its own.

vLLM's CPU mode patches torch for the whole process, so the process that runs the tests never imports it.
"""

import multiprocessing
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

ENV_SCRIPT = Path(__file__).parents[1] / "vllm_cpu" / "env.sh"
_backend = None


def cpu_environment(**variables):
    """The environment of a shell that has sourced `env.sh`."""
    listing = subprocess.check_output(["bash", "-c", 'source "$0" && env -0', ENV_SCRIPT], text=True)
    return dict(entry.split("=", 1) for entry in listing.split("\0") if entry) | variables


def _enter(environment):
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    sys.dont_write_bytecode = False


@contextmanager
def vllm_process(**variables):
    """Yields `call(function, *args)`, which runs a module-level function in one lasting process."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _enter, (cpu_environment(**variables),)) as pool:
        process = psutil.Process(pool.submit(os.getpid).result())
        try:
            yield lambda function, *args: pool.submit(function, *args).result(timeout=600)
        finally:
            _kill_tree(process)


def _load(folder, options):
    from latentgrm import LatentJudge

    global _backend
    _backend = LatentJudge.from_pretrained(folder, backend="vllm", disable_log_stats=False, **options)


def _with_judge(function, *args):
    return function(_backend, *args)


@contextmanager
def engine(folder, variables=None, **options):
    """Yields `call(function, *args)`, which gives the function a `LatentJudge` on vLLM as first argument."""
    with vllm_process(**variables or {}) as call:
        call(_load, str(folder), options)
        yield lambda function, *args: call(_with_judge, function, *args)


def _kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    """`latentgrm serve` on loopback. It can be killed, and started again on the same port."""

    def __init__(self, folder, log, *flags, variables=None):
        port = free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", Path(log)
        self._command = [sys.executable, "-m", "latentgrm", "serve", str(folder), "--port", str(port), *flags]
        self._environment = cpu_environment(**variables or {})

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, env=self._environment, stdout=log, stderr=log)
        deadline = time.monotonic() + 600
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health", trust_env=False).is_success:
                    return self
            time.sleep(0.25)
        self.kill()
        raise RuntimeError(f"The server did not start:\n{self.log.read_text()[-6000:]}")

    def kill(self):
        if self.process.poll() is None:
            _kill_tree(psutil.Process(self.process.pid))
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
