"""Rasterization of convex shapes, in scalar code that the CPU and CUDA share."""
