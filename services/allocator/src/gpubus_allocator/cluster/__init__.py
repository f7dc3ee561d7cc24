"""Pods that come from Kubernetes."""
