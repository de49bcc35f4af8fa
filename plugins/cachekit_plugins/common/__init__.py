"""Helpers that several groups of plugins share."""
