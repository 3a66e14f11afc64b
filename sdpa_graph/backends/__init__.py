"""Chips and their runtimes: the only code that names a vendor."""
