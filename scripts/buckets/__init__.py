"""A bucket in memory, on loopback, with the protocols and the limits of the real services."""
