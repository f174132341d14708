"""Turns the ops.yaml of each family into headers, descriptor tables, stubs and reference pages."""
