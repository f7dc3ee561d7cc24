"""The hardware as plain data: GPUs, their logical devices, and Ascend's chips."""
