"""Rows in, columns of tokens out.

encoder     the whole story: draft each row, tokenize the drafts, count what came out
sequences   what each shape of row is drafted as: a text, and the characters of it that are targets (`drafts`)
chats       the same for a chat, which is put in its template's form (`chat_inputs`, `escaping`), rendered
            (`templates`) and searched for its answers (`answer_spans`, `message_spans`)
engine      the fast tokenizer, under checks that it gives the ids of the real one (`spellings`)
learning    what all of them need to know of the tokenizer, learnt once
as_used     the tokenizer of a finished store, for saving beside a model
"""

# Raise it whenever the same rows would give other tokens or another mask. It is in a cache's key, and no fingerprint.
ENCODING_VERSION = 4
