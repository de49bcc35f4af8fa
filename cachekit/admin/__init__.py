"""What operators do to a store, as functions. `cachekit.cli` is their command line."""
