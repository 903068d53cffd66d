"""Validation, compilation, random streams, files and parallel execution."""
