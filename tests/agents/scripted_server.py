"""The real command line, with a model that says what `script` tells it to.

    python -m tests.agents.scripted_server JOURNAL serve MODEL ...

Each request gets a constraint that allows one token at a time, so the reply goes through the real
sampler, cache, parser and protocol. JOURNAL gains a line of JSON for each finished request.
"""

import json
import sys
from pathlib import Path

import numpy as np
from attrs import evolve

from magnitude.cli import main
from magnitude.engine.runner import Runner
from tests.agents import script
from tests.agents.model import VOCABULARY, tokenizer


class Dictation:
    def __init__(self, tokens, grammar):
        self.left, self.grammar = list(tokens), grammar

    def mask(self):
        allowed = self.grammar and self.grammar.mask()
        assert allowed is None or allowed[self.left[0]], "the request's grammar forbids the script"
        return np.arange(VOCABULARY) == self.left[0]

    def accept(self, token):
        assert token == self.left.pop(0)
        if self.grammar:
            self.grammar.accept(token)


def dictate(journal, submit=Runner.submit):
    def scripted(runner, request, listener):
        prompt = tokenizer().decode(list(request.prompt), skip_special_tokens=False)
        step, reply = script.reply(prompt)
        tokens = tokenizer().encode(reply + "<|im_end|>").ids
        grammar = request.constraint and request.constraint()

        def listen(event):
            if getattr(event, "finish_reason", None):
                entry = {"step": step, "prompt": prompt, "tokens": len(request.prompt)}
                entry |= {"cached": job.usage.cached_tokens, "max_tokens": request.max_tokens}
                with journal.open("a") as file:
                    print(json.dumps(entry), file=file)
            listener(event)

        job = submit(runner, evolve(request, constraint=lambda: Dictation(tokens, grammar)), listen)
        return job

    Runner.submit = scripted


if __name__ == "__main__":
    dictate(Path(sys.argv.pop(1)))
    main()
