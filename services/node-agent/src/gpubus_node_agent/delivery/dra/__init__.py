"""Serving kubelet as a driver for Dynamic Resource Allocation."""
