"""Models on other servers, asked through OpenAI's chat completions."""
