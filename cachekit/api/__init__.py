"""The types and interfaces that plugins see. Import them from `cachekit`."""
