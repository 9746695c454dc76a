"""Real Kafka, Redis and S3 servers on loopback, without Docker, for tests, benchmarks and development.

Only the standard library is used, so that this runs before anything is installed. A server keeps its
port and its data from one `start` to the next, which is how tests crash and restart one:

    with Redis(directory, {"appendonly": "yes"}) as redis:
        redis.kill()
        redis.start()
"""

from .downloads import ensure_conda_executable, ensure_jars, get_cache_directory
from .kafka import Kafka, KafkaCluster, ensure_kafka_jars
from .process import HOST, ServerError, ServerProcess, find_free_ports
from .redis import PRODUCTION_REDIS_SETTINGS, Redis, Sentinel
from .s3 import S3
from .shared import ensure_shared_server, stop_shared_servers

__all__ = [
    "HOST",
    "PRODUCTION_REDIS_SETTINGS",
    "S3",
    "Kafka",
    "KafkaCluster",
    "Redis",
    "Sentinel",
    "ServerError",
    "ServerProcess",
    "ensure_conda_executable",
    "ensure_jars",
    "ensure_kafka_jars",
    "ensure_shared_server",
    "find_free_ports",
    "get_cache_directory",
    "stop_shared_servers",
]
