"""Opwright beside its peers. `make compare` runs it; docs/performance.md gives the method."""
