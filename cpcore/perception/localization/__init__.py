"""Step 1: a particle filter estimates each agent's pose."""
