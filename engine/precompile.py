"""Compiling ahead: the second process that fills the caches of kernels while a request's first ones compile here.

That process is started only when kernels may be missing from the disk. Nothing waits for it, and nothing is read from
it but those caches, so whatever becomes of it, a request at worst compiles its own kernels.
"""

import atexit
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import psutil

from .runtime.host import host_total
from .runtime.torchrun import place
from .tensor_cache import TensorCache

MOST_THREADS = 12  # Triton's front end holds the GIL, so more would only wait
LEAST_MEMORY = 8 * 2**30  # of the host, available when the process starts
# Its arguments are our id, the module, and our import path, which holds the working folder only if ours does.
_START = "import runpy, sys; _, _, name, *sys.path = sys.argv; runpy.run_module(name, run_name='__main__')"

log = logging.getLogger("h3gen.precompile")  # at DEBUG, the second process also writes to our stderr

Job = Callable[[], object]  # gives what the process reads from its input

_due: ContextVar[Callable[[], None] | None] = ContextVar("due", default=None)


def kernel_cache() -> TensorCache:
    """The cache of CUDA kernels and of timed tilings. Triton has its own."""
    return TensorCache("kernels", "the compiled kernels", logging.getLogger("h3gen").warning)


def compile_threads() -> int:
    """The threads that may compile beside a request, which keeps a core."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores - 1, MOST_THREADS)


class Precompiler:
    """Runs a Python module in another process, one at a time, and hands it a job."""

    missed = False  # since the last clip ended, a kernel was not on the disk

    def __init__(self, module: str) -> None:
        self._module, self._lock = module, threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._busy, self._first, self._scratch = False, True, ExitStack()
        atexit.register(self.stop)

    def start(self) -> None:
        """Start the process, which makes its imports and waits for a job, unless it runs or has no room to."""
        with self._lock:
            if self._process and self._process.poll() is None:
                return
            if not _has_room():
                log.debug("no second process: it needs a spare core, %d GiB of RAM and rank 0", LEAST_MEMORY >> 30)
                return
            self.stop()
            environment = os.environ | {"CUDA_VISIBLE_DEVICES": "-1", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
            try:  # a compiler that is killed leaves its temporary files
                folder = tempfile.TemporaryDirectory(prefix="h3gen-", ignore_cleanup_errors=True)
                environment["TMPDIR"] = self._scratch.enter_context(folder)
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _START, str(os.getpid()), self._module, *map(str, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=None if log.isEnabledFor(logging.DEBUG) else subprocess.DEVNULL,
                    env=environment,
                    creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                )
            except OSError:
                log.debug("the second process did not start", exc_info=True)

    @contextmanager
    def serving(self, job: Job) -> Iterator[None]:
        """Hand over the job if a kernel has been missing, or as soon as this thread misses one within the block."""

        def hand_over() -> None:
            _due.set(None)
            try:
                self._hand_over(job)
            except Exception:  # this is called from within a kernel's launch
                log.debug("kernels are not compiled ahead", exc_info=True)

        token = _due.set(hand_over)
        try:
            if Precompiler.missed:
                hand_over()
            yield
        finally:
            _due.reset(token)

    @contextmanager
    def clip(self, kind: object) -> Iterator[None]:
        """Around the making of a clip, after which the process has no use.

        A miss in the middle of a clip leaves it no lead. So a program's first clip counts as a miss from its start,
        unless one of that `kind` has been made here before. Later clips have no loading for it to hide behind.
        """
        kinds = TensorCache("kernels", "the kinds of clips")
        new, self._first = self._first and kinds.get_bytes(kind) is None, False
        Precompiler.missed |= new
        try:
            yield
        finally:
            Precompiler.missed = False
            self.stop()
        if new:
            kinds.put_bytes(kind, b"made")

    def stop(self) -> None:
        """End the process. The caches take an entry whole or not at all."""
        with self._lock:
            process, busy, self._process, self._busy = self._process, self._busy, None, False
            if process:
                log.debug("the second process %s", "is stopped" if process.poll() is None else "had ended")
                process.kill()
                if not busy:
                    process.communicate()  # not `_feed`: at exit, Python 3.12 starts no thread
            self._scratch.close()

    def _hand_over(self, job: Job) -> None:
        with self._lock:
            self.start()
            if self._process and not self._busy:
                _feed(self._process, pickle.dumps(job()))
                self._busy = True


def note_miss() -> None:
    """Tell of a kernel that is not on the disk. Where one is missing, more will be."""
    Precompiler.missed = True
    if hand_over := _due.get():
        hand_over()


def _has_room() -> bool:
    """Ranks on one machine share the caches, so the first compiles for all. A frozen program is no Python."""
    own, is_python = place(), bool(sys.executable) and not getattr(sys, "frozen", False)
    spare = compile_threads() > 0 and min(psutil.virtual_memory().available, host_total()) >= LEAST_MEMORY
    return is_python and spare and not (own and own.gpu)


def _feed(process: "subprocess.Popen[bytes]", content: bytes) -> None:
    """Write to the process and reap it, on a thread that holds up neither the request nor the exit."""
    threading.Thread(target=process.communicate, args=(content,), name="h3gen-precompile", daemon=True).start()
