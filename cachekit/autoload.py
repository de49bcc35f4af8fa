"""The entry point that torch calls at the end of `import torch`."""

import os


def on_torch_import() -> None:
    # Unconfigured, this is all that runs.
    if not any(
        name.upper().startswith(("CACHEKIT_", "TORCHINDUCTOR_REDIS_"))
        or (name.startswith("TORCHINDUCTOR_") and name.endswith("_REMOTE_CACHE"))
        for name in os.environ
    ):
        return
    try:
        from cachekit import runtime

        runtime.start_from_environment()
    except Exception as error:  # noqa: BLE001 - torch would turn it into a failed import
        from cachekit.errors import NoCache
        from cachekit.util.messages import error_text, warn_once

        if isinstance(error, NoCache):  # torch would wrap an error in advice to stop loading us.
            raise SystemExit(f"cachekit: {error}") from None
        warn_once("off", f"could not start ({error_text(error)}). The cache is off.")
