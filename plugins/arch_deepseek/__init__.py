"""The Deepseek family."""
