"""Makes a file of requests into song folders."""
