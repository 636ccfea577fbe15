"""A scripted model provider that keeps the true bill, for the demo, the tests and the benchmarks."""
