"""Images, video and audio behind one interface.

kinds         the table of kinds, which is all that rows, stores, plans and collators know of them
references    finding an item: from what a row says to a path, a URL or bytes
files         reading it, and naming it so that a store can move with its data
placeholders  counting it: its place in a chat's text, and the tokens that it grows into
stored        loading it, as a store serves it

A kind is a line in `kinds`, a `Medium` that counts and loads its items (`images`, `videos`, `audio`),
and a line in `processor`.
"""
