"""From a lowered graph to a call: the choice of configs, the workspace, binaries, and the binding of buffers."""
