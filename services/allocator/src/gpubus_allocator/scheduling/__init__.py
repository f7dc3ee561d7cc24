"""Which pod is served when."""
