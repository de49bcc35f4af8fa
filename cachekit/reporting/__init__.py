"""Counters, warnings, the log, and the records that explain a miss."""
