"""Finds the tokens of a vocabulary that the grammar admits, without reading each of them."""

import re
from collections.abc import Hashable, Mapping

from .grammar import Cursor

# Lengths, ties, barlines, chords and keys need one of these. Without them, a token in a bar is a run of plain notes.
STRUCTURE = re.compile(r'[\d|"\[\]-]')


class Node:
    """The tokens that begin with one text."""

    def __init__(self) -> None:
        self.tokens: list[int] = []  # Those that are this text and no more.
        self.children: dict[str, Node] = {}
        self.height = 0  # The most characters that follow.

    def add(self, text: str, token: int) -> None:
        self.height = max(self.height, len(text))
        if text:
            self.children.setdefault(text[0], Node()).add(text[1:], token)
        else:
            self.tokens.append(token)

    def find(self, cursor: Cursor) -> list[int]:
        """Those whose remaining characters may follow `cursor`."""
        found = [*self.tokens]
        for child, after in self.step(cursor):
            found += child.find(after)
        return found

    def step(self, cursor: Cursor) -> list[tuple["Node", Cursor]]:
        characters = self.children.keys() & cursor.characters if self.children else ()
        return [(self.children[one], after) for one in characters if (after := cursor.step(one))]


class TokenTree:
    def __init__(self, texts: Mapping[int, str]) -> None:
        self.plain, self.structured = Node(), Node()
        self.known: dict[Hashable, list[int]] = {}
        for token, text in texts.items():
            (self.structured if STRUCTURE.search(text) else self.plain).add(text, token)

    def find(self, cursor: Cursor) -> list[int]:
        """The tokens that may follow `cursor`, in no particular order."""
        found = self.structured.find(cursor)
        for node, after in self.plain.step(cursor):
            found += self._find_notes(node, after) if after.state.mode == "item" else node.find(after)
        return found

    def _find_notes(self, node: Node, cursor: Cursor) -> list[int]:
        """Once a note has begun, the plain notes that can follow it depend only on the room that the bar has left."""
        key = node, cursor.options.items, cursor.begun, min(cursor.grammar.count_units(cursor.state), node.height + 1)
        if key not in self.known:
            self.known[key] = node.find(cursor)
        return self.known[key]
