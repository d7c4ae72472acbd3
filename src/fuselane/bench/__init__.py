"""Benchmarks. Each checks a result, times it beside its peers, and yields rows for a report."""
