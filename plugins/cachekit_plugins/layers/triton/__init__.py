"""The layers for what Triton builds."""
