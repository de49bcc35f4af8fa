"""The layers for AOTAutograd and FX graphs."""
