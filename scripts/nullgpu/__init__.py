"""A null GPU: a preloaded replacement for CUDA's libraries, on which no kernel is executed.

The real torch, Inductor and Triton compile, load, tune and launch on it. It checks what a driver
checks, and logs each launch. `docs/null-gpu.md` says what it cannot show.
"""
