"""Kernel logs as people save, export and paste them. The agent itself uses none of this."""
