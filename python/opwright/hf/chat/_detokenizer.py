"""Text from tokens that arrive one at a time."""

from __future__ import annotations

from typing import Any

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """A token may hold part of a character, and its spaces may depend on the token before it. So
    new tokens are decoded after those of the last piece, and held back until their text is whole.
    """

    def __init__(self, tokenizer: Any, context: list[int]) -> None:
        """`context` is what the new text continues."""
        self._tokenizer, self._last = tokenizer, context
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        piece = self.rest()
        if not piece or piece.endswith(_INCOMPLETE):
            return ""
        self._last, self._held = self._held, []
        return piece

    def rest(self) -> str:
        """The text of the tokens that are held back."""
        before, text = self._decode(self._last), self._decode(self._last + self._held)
        # Where bytes are tokens, a broken character spoils those of the last piece too.
        return text[len(before) :] if text.startswith(before) else self._decode(self._held)

    def _decode(self, ids: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(ids, **options))
