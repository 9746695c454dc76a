"""The model service in a process of its own, so that no model blocks ingestion."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from celltide.errors import CelltideError
from celltide.namespace import Namespace
from celltide.settings import Settings
from celltide.store import Transaction
from streams.jobs.registry import JOB_NAMES, SHARD_JOBS
from streams.runtime.allocator import configure_allocators
from streams.runtime.scheduler.job_errors import record_failure
from streams.runtime.scheduler.role import ServiceRole

RESTART_INTERVAL_S = 10
STOP_TIMEOUT_S = 3

log = logging.getLogger(__name__)


class ModelProcess:
    """Supervises a child process that runs the model service with `settings`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._process: BaseProcess | None = None
        self._control_pipe: Connection
        self._started_at, self._role = -float("inf"), ServiceRole()

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.is_alive()

    def ensure_running(self, role: ServiceRole | None = None) -> None:
        """Run the service in `role`, by default alone. It starts at most once every `RESTART_INTERVAL_S`."""
        previous_role, self._role = self._role, role or ServiceRole()
        if previous_role.is_leader and not self._role.is_leader:
            self.stop()  # which frees the leader's views
        if self._process and self._role != previous_role:
            with suppress(OSError):  # the process has ended
                self._control_pipe.send(self._role)
        if self._process and not self._process.is_alive():
            log.warning(
                "The model service ended with status %s, and will be started again.", self._process.exitcode
            )
            if (exit_code := self._process.exitcode or 0) < 0:
                self._record_signal(-exit_code)
            self.stop()
        if not self._process and time.monotonic() - self._started_at > RESTART_INTERVAL_S:
            context = multiprocessing.get_context("spawn")
            child_end, self._control_pipe = context.Pipe(duplex=False)
            self._process = context.Process(
                target=_run_service_process, args=(self._settings, self._role, child_end), daemon=True
            )
            self._process.start()
            self._started_at = time.monotonic()
            child_end.close()

    def _record_signal(self, signal_number: int) -> None:
        """A signal, such as the out-of-memory killer's, leaves the service no time to record its failure."""
        message, transaction = f"The model service was terminated by signal {signal_number}.", Transaction()
        with suppress(CelltideError), closing((namespace := Namespace.open(self._settings)).store):
            record_failure(namespace, transaction, JOB_NAMES if self._role.is_leader else SHARD_JOBS, message)
            namespace.store.commit(transaction)

    def stop(self) -> None:
        """Signal shutdown, and kill the process if it is still alive after `STOP_TIMEOUT_S`."""
        if process := self._process:
            self._process = None
            self._control_pipe.close()
            process.join(STOP_TIMEOUT_S)
            process.kill()
            process.join()


def _run_service_process(settings: Settings, role: ServiceRole, control_pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the worker handles Ctrl-C, and stops this process
    os.nice(5)
    configure_allocators()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # idle OpenMP threads would spin
    stop = threading.Event()

    def receive_roles() -> None:
        nonlocal role
        with suppress(EOFError, OSError):  # when the worker closes its end, or dies
            while True:
                role = control_pipe.recv()
        stop.set()
        time.sleep(1)
        os._exit(0)  # safe during a long refresh, since its commit is atomic

    threading.Thread(target=receive_roles, daemon=True).start()
    from streams.runtime.scheduler.service import run_model_service

    try:
        run_model_service(Namespace.open(settings), stop, lambda: role)
    except CelltideError as error:
        raise SystemExit(f"Model service: {error}") from None
