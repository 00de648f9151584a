"""Turns text into tokens and back: words, characters, bytes and subwords."""
