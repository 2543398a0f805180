"""Prompts as tokens, and tokens as text."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ._options import BadRequest

# What a tokenizer gives for the bytes of half a character.
_UNFINISHED = "\ufffd"


def _encoded(prompt: Any, tokenizer: Any) -> Any:
    if tokenizer is None:
        raise BadRequest(ValueError, "the prompt is text or a chat", "tokens, or a tokenizer")
    try:
        if isinstance(prompt, str):
            return tokenizer.encode(prompt)
        options = {"add_generation_prompt": True, "return_dict": False}
        return tokenizer.apply_chat_template(list(prompt), **options)
    except Exception as failure:  # a chat template may raise anything
        came = f"the tokenizer refuses {prompt!r:.60} ({type(failure).__name__}: {failure})"
        wanted = "valid Unicode, or a chat that its template takes"
        raise BadRequest(ValueError, came, wanted) from None


def tokens_of(prompt: Any, tokenizer: Any, known: int) -> "array[int]":
    is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
    if isinstance(prompt, str) or is_chat:
        prompt = _encoded(prompt, tokenizer)
    elif isinstance(prompt, bytes | bytearray):  # they would pass for token ids
        raise BadRequest(TypeError, "the prompt is bytes", "it decoded to text")
    try:
        is_array = isinstance(prompt, Tensor | np.ndarray)
        tokens = array("i", prompt.tolist() if is_array else list(prompt))
    except TypeError:
        wanted = "text, chat messages or one list of token ids"
        raise BadRequest(TypeError, f"the prompt is {prompt!r:.60}", wanted) from None
    except OverflowError:
        tokens = array("i", [-1])
    if not tokens:
        raise BadRequest(ValueError, "the prompt is empty", "at least one token")
    if np.frombuffer(tokens, np.uint32).max() >= known:
        bad = next(x for x in map(int, prompt) if not 0 <= x < known)
        raise BadRequest(IndexError, f"the prompt has token {bad}", f"0 to {known - 1}")
    return tokens


def text_of(tokenizer: Any, tokens: Sequence[int], *, with_special: bool = False) -> str:
    options = {"skip_special_tokens": not with_special, "clean_up_tokenization_spaces": False}
    return str(tokenizer.decode(list(tokens), **options))


class TextStream:
    """A token's text depends on those before it, and a character may take several tokens. So each
    new piece is decoded together with the last one.
    """

    def __init__(self, tokenizer: Any, *, with_special: bool = False) -> None:
        self._tokenizer, self._with_special = tokenizer, with_special
        self._tokens: list[int] = []
        self._given = 0  # of those tokens

    def _text(self, tokens: list[int]) -> str:
        return text_of(self._tokenizer, tokens, with_special=self._with_special)

    def push(self, tokens: Sequence[int], *, is_last: bool = False) -> str:
        """The text that these tokens complete."""
        self._tokens += tokens
        before, text = self._text(self._tokens[: self._given]), self._text(self._tokens)
        if not is_last and (len(text) <= len(before) or text.endswith(_UNFINISHED)):
            return ""
        del self._tokens[: self._given]
        self._given = len(self._tokens)
        return text[len(before) :]


class StopStrings:
    """Is called after each token that joins `tokens`, and says whether a string has appeared."""

    def __init__(self, tokenizer: Any, strings: Sequence[str], tokens: "array[int]") -> None:
        self._stream = TextStream(tokenizer, with_special=True)
        self._strings, self._tokens, self._tail = strings, tokens, ""
        self._kept = max(map(len, strings))

    def __call__(self) -> bool:
        text = self._tail + self._stream.push(self._tokens[-1:])
        self._tail = text[-self._kept :]
        return any(string in text for string in self._strings)
