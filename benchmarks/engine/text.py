"""Supplies English text that every machine has: the prose of Python's language reference."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer


def prose() -> str:
    paragraphs = (paragraph for _, topic in sorted(topics.items()) for paragraph in topic.split("\n\n"))
    flowing = (" ".join(text.split()) for text in paragraphs if text[:1].isalpha() and text.endswith("."))
    return "\n\n".join(dict.fromkeys(flowing))


def tokenizer_of(folder: Path) -> Tokenizer:
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def prompts(folder: Path, tokens: int) -> Iterator[str]:
    """Yields prompts of exactly `tokens` tokens. Each starts elsewhere in the text, so none is cached."""
    tokenizer = tokenizer_of(folder)
    token_ids = tokenizer.encode(prose()).ids
    for start in itertools.count(0, 101):
        first = start % (len(token_ids) - tokens)
        text = tokenizer.decode(token_ids[first : first + tokens])
        if len(tokenizer.encode(text).ids) == tokens:
            yield text
