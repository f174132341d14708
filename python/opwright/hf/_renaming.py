"""A class that pickled models of version 0.1.0 refer to by this module's name."""

from __future__ import annotations


class _KeepColumns:
    """A step in conversion rules that saving no longer applies."""

    @property
    def reverse_op(self) -> _KeepColumns:
        return self
