"""The layers for what the C++ compiler builds."""
