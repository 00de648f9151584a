"""The tokens that do not stand for a piece of text."""

EOS = "<eos>"  # The end of a line, in a vocabulary of words.
UNK = "<unk>"  # A word or a character that the vocabulary lacks.
DOCUMENT_END = "<end of document>"  # No text is tokenized to this, because it contains spaces.

# One Billion Word has its own names for the first two.
LM1B_EOS = "<S>"
LM1B_UNK = "<UNK>"

# On the way to a tokenizer, this character stands for DOCUMENT_END. Unicode reserves it for such
# internal uses, and it is replaced wherever a user's text has it.
DOCUMENT_END_CHAR = "\ufdd0"

# The id that a tokenizer returns for a token that is outside its vocabulary.
UNKNOWN = -1
