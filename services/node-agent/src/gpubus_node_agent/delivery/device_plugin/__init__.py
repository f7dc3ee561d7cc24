"""Serving kubelet as a device plugin."""
