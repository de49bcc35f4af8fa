"""The layers for the results of benchmarks."""
