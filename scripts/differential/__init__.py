"""Runs torch's own operator and module samples through the cache, against stock torch."""
