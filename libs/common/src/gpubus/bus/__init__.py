"""Talking to NATS."""
