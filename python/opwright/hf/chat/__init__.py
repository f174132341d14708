"""Text in and text out, for `opwright generate` and `opwright chat`."""
