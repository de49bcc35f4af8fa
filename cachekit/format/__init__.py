"""The stored format: keys, entries, seals and hints."""
