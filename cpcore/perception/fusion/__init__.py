"""Step 3: report selection, the inverse sensor model and the combination rules."""
