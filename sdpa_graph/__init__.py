"""An open graph API for attention."""
