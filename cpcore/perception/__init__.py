"""The algorithms that run in a vehicle. No module here reads the ground truth."""
