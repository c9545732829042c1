"""The HTTP server behind `yue2-hf serve`."""
