"""Where the time goes: the rates of kernels, and the report."""
