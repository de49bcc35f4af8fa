"""Layers that store nothing, and that other layers need in order to be safe."""
