"""Turns what the driver and the kernel log say into events and an inventory."""
