"""Step 4: motion model, data association and existence probability."""
