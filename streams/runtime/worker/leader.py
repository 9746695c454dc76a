"""What one worker does for the whole group: the watermark, the models, erasures and garbage collection."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from celltide.errors import FencedError, StoreUnreachable
from celltide.layout import heartbeats, model_state, refresh_requests
from celltide.namespace import Namespace
from streams.kafka.admin import AdminClient
from streams.kafka.errors import RETRIABLE_ERRORS
from streams.outputs import forecast_topic
from streams.runtime.erasure import monitor_erasures
from streams.runtime.history_maintenance import monitor_history
from streams.runtime.scheduler.process import ModelProcess
from streams.runtime.scheduler.role import ServiceRole
from streams.runtime.session_collector import SessionCollector
from streams.runtime.watermark_tracker import POLL_INTERVAL_S, WatermarkTracker
from streams.runtime.worker.rejection_monitor import RejectionRateMonitor

SESSION_COLLECTION_INTERVAL_S = 60

log = logging.getLogger(__name__)


class LeaderThread(threading.Thread):
    """Runs in every worker of `namespace`, and acts while `is_leader` is set and `is_member()` confirms it.

    It runs the model service if `run_models`, and sends forecasts to `output_topic` if given.
    On other workers, the service runs only the shard jobs of `shard_ids`, unless the leader runs no models.
    """

    def __init__(
        self,
        namespace: Namespace,
        run_models: bool,
        output_topic: str | None,
        is_member: Callable[[], bool],
    ) -> None:
        super().__init__(name="leader", daemon=True)
        self.is_leader = self.has_backlog = self._leads_models = False
        self.shard_ids: tuple[int, ...] = ()
        self.fatal_error: Exception | None = None
        self._namespace, self._output_topic = namespace, output_topic
        self._admin, self._is_member = AdminClient(namespace.settings), is_member
        self._model_process = ModelProcess(namespace.settings) if run_models else None
        self._watermark_tracker: WatermarkTracker | None = None
        self._rejection_monitor = RejectionRateMonitor(namespace)
        self._session_collector, self._next_collection_at = SessionCollector(namespace, self._admin), 0.0
        self._stop_event = threading.Event()

    def run(self) -> None:
        # On its own thread, since a purge waits for every worker and must not delay the watermark.
        arguments = (self._namespace, lambda: self.is_leader, self._stop_event)
        threading.Thread(target=monitor_erasures, args=arguments, name="erasure", daemon=True).start()
        threading.Thread(target=monitor_history, args=arguments, name="history", daemon=True).start()
        try:
            while not self._stop_event.wait(POLL_INTERVAL_S):
                self._run_leader_tasks() if self.is_leader else self._run_follower_tasks()
        except Exception as error:
            self.fatal_error = error
        finally:
            self._stop_leader_tasks()
            self._admin.close()

    def request_stop(self) -> None:
        """Make the thread stop its tasks and exit."""
        self._stop_event.set()

    def _run_leader_tasks(self) -> None:
        is_taking_over = not self._watermark_tracker or (
            self._model_process and not self._model_process.is_running
        )
        if (
            is_taking_over and not self._is_member()
        ):  # another worker may have led while this one was suspended
            return
        if self._model_process:
            self._model_process.ensure_running(ServiceRole(True, self.shard_ids, self.has_backlog))
        try:
            if not self._watermark_tracker:
                runs_models = self._model_process is not None
                self._watermark_tracker = WatermarkTracker(self._namespace, self._admin, runs_models)
            self._watermark_tracker.update_watermark()
            self._rejection_monitor.check_rate()
            if self._output_topic:
                forecast_topic.publish_forecasts(self._namespace, self._output_topic)
            if time.monotonic() >= self._next_collection_at:
                self._next_collection_at = time.monotonic() + SESSION_COLLECTION_INTERVAL_S
                self._session_collector.collect_sessions()
        except FencedError:
            self._watermark_tracker = None
        except RETRIABLE_ERRORS as error:
            log.warning("Retrying the leader's tasks. %s", error)
            self._stop_event.wait(2)

    def _run_follower_tasks(self) -> None:
        if self._model_process and self.shard_ids:
            self._watermark_tracker = None
            with suppress(StoreUnreachable):  # which the stream thread reports
                self._leads_models = self._should_lead_models()
            self._model_process.ensure_running(
                ServiceRole(self._leads_models, self.shard_ids, self.has_backlog)
            )
        else:
            self._stop_leader_tasks()

    def _should_lead_models(self) -> bool:
        """If the leader runs no models, the service with the lowest shard runs the global jobs."""
        if heartbeats.read_feed_status(self._namespace).get("leader_runs_models", True):
            return False
        owned_shard_ids = model_state.read_owned_shards(self._namespace, refresh_requests.HEARTBEAT_TIMEOUT_S)
        is_leading = self._leads_models and self._model_process and self._model_process.is_running
        # An evicted worker still has its shards, and would fence their new owner's service again and again.
        return min(owned_shard_ids, default=None) in self.shard_ids and bool(is_leading or self._is_member())

    def _stop_leader_tasks(self) -> None:
        self._watermark_tracker = None
        if self._model_process:
            self._model_process.stop()
