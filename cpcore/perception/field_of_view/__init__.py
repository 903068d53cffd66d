"""Step 2: the visible cells, and the visible fraction of each box."""
