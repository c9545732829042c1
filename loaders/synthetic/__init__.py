"""Made-up weights in the layout of the release, for tests and benchmarks."""
