"""One family of kernels a file. Each has its code, and a function that binds views to it and cuts it into tasks."""
