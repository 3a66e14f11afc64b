"""The benchmark: the flags and output of Composable Kernel's (CK) attention examples, and suites of such cases."""
