"""Settings, and the parsers for their values."""
