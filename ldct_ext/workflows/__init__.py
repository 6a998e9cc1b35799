"""Where `python -m monai.bundle run` enters."""
