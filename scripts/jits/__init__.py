"""Jobs for the JITs of other packages, their environment, and their benchmark."""
