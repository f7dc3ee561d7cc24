"""Pods that come from the bus, where there is no cluster."""
