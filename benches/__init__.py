"""Benchmarks of rollstore beside its peers. `docs/benchmarks.md` has the method."""
