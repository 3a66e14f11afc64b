"""The public API: graphs, handles, arrays and caches."""
