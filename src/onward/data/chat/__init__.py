"""Chats: their many spellings, and the place of the replies in what a template writes."""
