"""The version of cachekit."""

__version__ = "0.1.0"
