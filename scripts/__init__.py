"""Tools for trying, measuring and stressing cachekit. Run each as `python -m scripts.NAME`."""
