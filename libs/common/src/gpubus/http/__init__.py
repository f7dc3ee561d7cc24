"""The HTTP port that every service has, for probes and metrics."""
