"""A private MinIO server on the loopback interface, for tests and measurements."""

import os
import subprocess
from pathlib import Path
from typing import Any

import botocore.session

from scripts import certificates
from scripts.redis_server import free_port, is_listening, wait_until

PROGRAM, BUCKET = "minio", "cachekit"
_KEY, _SECRET = "cachekit-tests", "the-secret-of-the-tests"


def environment(port: int, key: str = _KEY, secret: str = _SECRET) -> dict[str, str]:
    """With these variables, botocore looks nowhere else for an endpoint or for credentials."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


class S3Server:
    """A real server with one empty bucket."""

    def __init__(self, folder: Path, *, tls: bool = False) -> None:
        self._folder = folder
        self.port = free_port()
        # MinIO serves TLS if it finds a certificate there.
        self.certificate = (
            certificates.for_loopback(folder / ".minio" / "certs")[0] if tls else None
        )

    def client(self, service: str = "s3") -> Any:
        return botocore.session.Session().create_client(
            service,
            "us-east-1",
            endpoint_url=f"http{'s' if self.certificate else ''}://127.0.0.1:{self.port}",
            verify=self.certificate and str(self.certificate),
            aws_access_key_id=_KEY,
            aws_secret_access_key=_SECRET,
        )

    def __enter__(self) -> "S3Server":
        self._folder.mkdir(parents=True, exist_ok=True)
        env = {
            **{"PATH": os.environ["PATH"], "HOME": str(self._folder)},
            **{"MINIO_ROOT_USER": _KEY, "MINIO_ROOT_PASSWORD": _SECRET},
            # It would otherwise serve a console, and look for updates on the internet.
            **dict.fromkeys(("MINIO_BROWSER", "MINIO_UPDATE", "MINIO_CALLHOME_ENABLE"), "off"),
        }
        address = ["--quiet", "--address", f"127.0.0.1:{self.port}"]
        command = [PROGRAM, "server", *address, str(self._folder / "data")]
        self._process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
        try:
            wait_until(self._make_bucket)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def _make_bucket(self) -> bool:
        if not is_listening(self.port):
            return False
        self.client().create_bucket(Bucket=BUCKET)  # botocore retries while the server starts up.
        return True
