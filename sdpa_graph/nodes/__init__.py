"""A graph as it is declared: tensors and nodes, their checks, and their lowering to problems. It needs no device."""
