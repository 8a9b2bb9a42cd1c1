"""The OpenAI and Anthropic APIs. Each reads a request body and words the reply."""
