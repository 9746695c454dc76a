"""An S3 server."""

import json
import urllib.request
from pathlib import Path

from .downloads import (
    ensure_conda_executable,
)
from .process import (
    HOST,
    START_TIMEOUT_S,
    ServerProcess,
    find_free_ports,
)


class S3(ServerProcess):
    """SeaweedFS with one empty bucket, whose URL is `address`. Clients need `environment`."""

    ready_line = "Start Seaweed S3 API Server"
    bucket_name, access_key, secret_key = "celltide", "test-access-key", "test-secret-key"

    def __init__(self, directory: Path) -> None:
        port_flags = [
            f"{service}.{flag}"
            for service in ("master", "volume", "filer", "s3")
            for flag in ("port", "port.grpc")
        ]
        ports = dict(zip(port_flags, find_free_ports(len(port_flags)), strict=True))
        defaults = {
            "ip": HOST,
            "ip.bind": HOST,
            "s3": "true",
            "s3.port.iceberg": 0,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1000,
            "volume.max": 100,
            "volume.minFreeSpace": 0,
            "volume.preStopSeconds": 0,
        }
        super().__init__(directory, defaults | ports)
        self.address = f"s3://{self.bucket_name}"
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{ports['s3.port']}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
        }

    def prepare_command(self) -> list[str]:
        config, credentials = (
            self.directory / "s3.json",
            {"accessKey": self.access_key, "secretKey": self.secret_key},
        )
        identity = {"name": "test", "credentials": [credentials], "actions": ["Read", "Write", "List"]}
        config.write_text(json.dumps({"identities": [identity]}))
        settings = {"dir": self.directory, "s3.config": config, **self.settings}
        flags = [f"-{name}={value}" for name, value in settings.items()]
        return [ensure_conda_executable("weed"), "-logtostderr", "server", *flags]

    def _wait_until_ready(self) -> None:
        super()._wait_until_ready()
        # The filer creates the bucket as the parent of an upload, which also waits for a writable volume.
        url = f"http://{HOST}:{self.settings['filer.port']}/buckets/{self.bucket_name}/ready"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for method, body in (("PUT", b"ready"), ("DELETE", None)):
            opener.open(urllib.request.Request(url, body, method=method), timeout=START_TIMEOUT_S).close()
