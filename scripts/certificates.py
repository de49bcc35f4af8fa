"""Certificates for TLS on loopback."""

import subprocess
from pathlib import Path


def for_loopback(folder: Path) -> tuple[Path, Path]:
    """Return a certificate that is its own authority, and its key, under the names MinIO wants."""
    folder.mkdir(parents=True, exist_ok=True)
    certificate, key = folder / "public.crt", folder / "private.key"
    options = "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    subject = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", *options.split(), *subject, "-out", certificate, "-keyout", key]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return certificate, key
