"""Fleets that are described in a file."""
