"""The error types that are not Python's own."""


class cudnnGraphNotSupportedError(Exception):
    """The graph is valid, but no engine runs it. Callers skip on this, so it never stands for a fault of ours."""


class CompileError(RuntimeError):
    """A kernel could not be compiled: the compiler is missing, or it rejected the source."""


class DeviceError(RuntimeError):
    """A device is missing, or its runtime reported a failure."""
