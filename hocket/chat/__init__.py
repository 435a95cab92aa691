"""Conversations: templates, tools, and replies with thinking or calls in them."""
