"""The values that cross package boundaries, and their memory layouts in kernels."""
