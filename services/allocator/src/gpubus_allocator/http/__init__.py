"""The HTTPS ports of the webhook and the extender."""
