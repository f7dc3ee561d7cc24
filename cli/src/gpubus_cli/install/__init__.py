"""Certificates and programs that an installation needs."""
