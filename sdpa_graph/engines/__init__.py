"""Engines turn a problem into launches. They are pure functions of the problem and the target."""
