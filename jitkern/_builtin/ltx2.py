"""Declarations of the LTX-2 decoder fusions."""
