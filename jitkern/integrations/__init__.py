"""Runs the models of other libraries on jitkern. Each module needs the extra of its name."""
