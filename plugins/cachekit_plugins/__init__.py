"""The built-in plugins. They use the same hooks as any other, and all of it is private."""
