"""A Kafka broker, and a cluster of three."""

import base64
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from .downloads import (
    ensure_jars,
)
from .process import (
    HOST,
    ServerProcess,
    find_executable,
    find_free_ports,
    run_command,
)

KAFKA_VERSION = "4.4.0"
KAFKA_ARTIFACTS = (f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}", "org.slf4j:slf4j-simple:1.7.36")
JAVA_OPTIONS = (
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
)
SINGLE_BROKER_CONFIG = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 100,
    "log.cleaner.dedupe.buffer.size": 16 << 20,
}
REPLICATED_BROKER_CONFIG = {
    "default.replication.factor": 3,
    "min.insync.replicas": 2,
    "offsets.topic.replication.factor": 3,
    "broker.session.timeout.ms": 4000,
    "broker.heartbeat.interval.ms": 500,
    "replica.fetch.backoff.ms": 200,
    "quota.window.num": 3,  # a client is throttled after 2 s of its quota, not 10 s
    "log.cleaner.backoff.ms": 500,
    "num.network.threads": 1,
    "num.io.threads": 2,
}


def ensure_kafka_jars() -> Path:
    """Return the cache directory of Kafka's jars."""
    return ensure_jars(f"kafka-{KAFKA_VERSION}", KAFKA_ARTIFACTS)


class Kafka(ServerProcess):
    """A single broker in KRaft mode. `address` is its plain-text listener, as `host:port`.

    Each of `protocols` (`SSL`, `SASL_PLAINTEXT`, `SASL_SSL`) gets a further listener of that name, found
    in `addresses`. Its key store and JAAS lines go in `settings`.
    """

    ready_line = "Kafka Server started"
    heap_mb = 768

    def __init__(
        self, directory: Path, settings: Mapping[str, object] | None = None, protocols: Sequence[str] = ()
    ) -> None:
        names = ["PLAINTEXT", *protocols]
        controller_port, *ports = find_free_ports(len(names) + 1)
        self.addresses = {name: f"{HOST}:{port}" for name, port in zip(names, ports, strict=True)}
        self.address = self.addresses["PLAINTEXT"]
        self.controller_address = f"{HOST}:{controller_port}"
        self.cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        listeners = ",".join(f"{name}://{address}" for name, address in self.addresses.items())
        security = ["CONTROLLER:PLAINTEXT", *(f"{name}:{name}" for name in names)]
        network = {
            "listeners": f"{listeners},CONTROLLER://{HOST}:{controller_port}",
            "advertised.listeners": listeners,
            "listener.security.protocol.map": ",".join(security),
            "controller.quorum.voters": f"1@{HOST}:{controller_port}",
        }
        super().__init__(directory, {**SINGLE_BROKER_CONFIG, **network, **(settings or {})})

    def prepare_command(self) -> list[str]:
        data, config = self.directory / "data", self.directory / "server.properties"
        settings = {"log.dirs": data, **self.settings}
        config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        java = [
            find_executable("java", "default-jre-headless"),
            f"-Xmx{self.heap_mb}m",
            *JAVA_OPTIONS,
            "-cp",
            f"{ensure_kafka_jars()}/*",
        ]
        if not (data / "meta.properties").exists():
            arguments = [
                "kafka.tools.StorageTool",
                "format",
                f"--cluster-id={self.cluster_id}",
                f"--config={config}",
            ]
            run_command([*java, *arguments], "format Kafka's storage", self.directory)
        return [*java, "kafka.Kafka", str(config)]


class KafkaCluster:
    """Three brokers under `directory`, each also a controller. Topics have three replicas by default.

    `brokers` maps node ids to brokers, and `address` lists all their listeners.
    """

    def __init__(self, directory: Path) -> None:
        self.brokers = {
            node_id: Kafka(directory / f"broker-{node_id}", {**REPLICATED_BROKER_CONFIG, "node.id": node_id})
            for node_id in (1, 2, 3)
        }
        self.address = ",".join(broker.address for broker in self.brokers.values())
        voters = ",".join(
            f"{node_id}@{broker.controller_address}" for node_id, broker in self.brokers.items()
        )
        for broker in self.brokers.values():
            broker.settings["controller.quorum.voters"] = voters
            broker.cluster_id, broker.heap_mb = self.brokers[1].cluster_id, 320

    def __enter__(self) -> Self:
        try:
            with ThreadPoolExecutor() as pool:  # no broker is ready until a quorum runs
                list(pool.map(Kafka.start, self.brokers.values()))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for broker in self.brokers.values():
            if hasattr(broker, "process"):
                broker.kill()
