"""The version of cachekit."""

__version__ = "0.2.0"
