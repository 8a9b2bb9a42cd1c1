"""Runs a chat template in a sandbox, and learns from it how its model talks."""
