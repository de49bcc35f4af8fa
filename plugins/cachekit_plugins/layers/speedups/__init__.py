"""Layers that only make torch start sooner. No other code depends on them."""
