"""Segments on other machines. Rank 0 serves, and has the last layers; each other rank helps it."""
