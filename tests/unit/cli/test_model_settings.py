"""Which of the models' settings a command works with, and which it leaves behind."""

import time

import pytest

from celltide.errors import CelltideError
from celltide.layout import refresh_requests
from celltide.namespace import Namespace
from celltide.settings import Settings
from celltide.store import Transaction
from streams.admin.model_settings import persist_settings_on_success


@pytest.fixture
def namespace(tmp_path):
    def namespace(**given):
        return Namespace.open(Settings(store=str(tmp_path / "s.db"), timezone="UTC", **given), create=True)

    with persist_settings_on_success(namespace(levels="1,2", weighted_ties=True)):
        return namespace


def test_a_reader_may_try_another_value_without_keeping_it(namespace):
    tried = namespace(levels="auto").settings
    assert (tried.levels, tried.weighted_ties, namespace().settings.levels) == ("auto", True, "1,2")
    assert namespace(namespace="other").settings.levels == "auto"


def test_a_value_that_the_running_service_would_ignore_is_refused(namespace):
    transaction = Transaction()
    refresh_requests.write_heartbeat(namespace(), transaction, time.time())
    namespace().store.commit(transaction)
    with persist_settings_on_success(namespace(levels="1,2")):
        pass
    with (
        pytest.raises(CelltideError, match="levels = 1,2"),
        persist_settings_on_success(namespace(levels="auto")),
    ):
        pass
