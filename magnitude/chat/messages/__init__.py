"""Reads OpenAI-style messages and tools into a `Conversation`."""
