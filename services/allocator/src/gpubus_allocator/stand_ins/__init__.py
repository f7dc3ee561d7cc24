"""Pods of our own that tell Kubernetes, in whole cards, what shares take and what they lack."""
