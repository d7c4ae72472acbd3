"""Token ids in, token ids out: what runs when, in which pages, and how the next token is chosen."""
