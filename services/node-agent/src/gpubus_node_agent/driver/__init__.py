"""Each vendor's driver library, and the worker process that calls it."""
