"""The front ends: the command line, batches, the server and the studio."""
