"""Turns a conversation into a prompt, and the reply into reasoning, answer and tool calls.

`chat_format.py` is the way in. It learns the model's `template/`, renders the `prompt/`, and gives
the engine a `guide.py`, which runs the `parsing/` and any `grammar/` on each token.
"""
