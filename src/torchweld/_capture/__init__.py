"""From a Python function to a functional graph of ATen operators with symbolic sizes."""
