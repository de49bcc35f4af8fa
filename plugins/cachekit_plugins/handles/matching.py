"""Names of classes that stay the same when upstream moves a class to another module."""

import functools


@functools.lru_cache(maxsize=4096)
def lineage(cls: type) -> tuple[str, ...]:
    """`package:ClassName` for the class and each of its bases, the most specific first."""
    return tuple(
        f"{str(base.__module__).partition('.')[0]}:{base.__name__}" for base in cls.__mro__
    )
