"""OpenAI's Responses, with nothing stored between requests."""
