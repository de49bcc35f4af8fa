"""Builds by nvcc, GCC and Clang that other packages start: one kind of entry, and its layers."""
