"""The implementation of `Cache`: lookups, saves, leases and prefetching."""
