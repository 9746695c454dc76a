"""Model settings are persisted per namespace, so that omitting them from a command changes no result."""

from collections.abc import Iterator
from contextlib import contextmanager

from celltide.errors import ConfigurationError
from celltide.layout.refresh_requests import is_service_running
from celltide.namespace import Namespace


@contextmanager
def persist_settings_on_success(namespace: Namespace) -> Iterator[None]:
    """Persist the explicit model settings of `namespace`, unless the block raises: they may be the cause."""
    if changes := namespace.get_changed_model_settings():
        _reject_change_if_service_running(namespace, min(changes))
    yield
    namespace.persist_model_settings()


def _reject_change_if_service_running(namespace: Namespace, name: str) -> None:
    if is_service_running(namespace):
        value = namespace.persisted_model_settings[name]
        raise ConfigurationError(
            f"The workers run the models with {name} = {'auto' if value is None else value}."
            f" Leave {name} unset here, or restart them with the new value."
        )
