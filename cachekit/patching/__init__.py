"""The tools with which torch and Triton are patched."""
