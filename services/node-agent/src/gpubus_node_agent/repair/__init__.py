"""A node's repairs: their steps, and what carries them out."""
