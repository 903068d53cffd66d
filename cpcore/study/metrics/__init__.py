"""Additive counts against the ground truth, and the scores computed from them."""
