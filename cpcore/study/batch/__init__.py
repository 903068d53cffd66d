"""The paper's sweep on arrays, for the CPU and CUDA. `study.loop` is its reference."""
