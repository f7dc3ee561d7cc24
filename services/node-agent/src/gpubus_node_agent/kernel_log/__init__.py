"""The driver's messages in the kernel log."""
