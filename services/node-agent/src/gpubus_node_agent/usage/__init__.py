"""Measures what each pod really uses, and steers HAMi-core by it."""
