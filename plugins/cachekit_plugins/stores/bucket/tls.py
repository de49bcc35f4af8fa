"""Spares each new connection the parsing of the whole CA bundle, which takes about 25 ms."""

import functools
import ssl
import threading


def load_certificates_once(context: ssl.SSLContext) -> ssl.SSLContext:
    """urllib3 loads them for each connection, also into a context that it shares."""
    load, lock = functools.cache(context.load_verify_locations), threading.Lock()

    def load_in_turn(*args: object, **kwargs: object) -> None:
        with lock:
            load(*args, **kwargs)

    context.load_verify_locations = load_in_turn  # type: ignore[method-assign]
    return context
