"""The real command line, with a model that says what `script` tells it to.

    python -m tests.agents.scripted_server JOURNAL serve MODEL ...

Each request gets a guide that allows one token at a time, so the reply goes through the real
sampler, cache, parser and protocol. JOURNAL gains a line of JSON for each finished request.
"""

import json
import sys
from pathlib import Path

import numpy as np
from attrs import evolve

from magnitude.cli import main
from magnitude.engine.core import EngineCore
from tests.agents import script
from tests.agents.model import VOCABULARY, tokenizer


class Dictation:
    """Stands between the engine and the request's own guide."""

    forced, may_resample, at_boundary = None, False, False
    mode = property(lambda self: len(self.left))

    def __init__(self, tokens, guide):
        self.left, self.guide = list(tokens), guide

    def mask(self):
        allowed = self.guide.mask()
        assert allowed is None or allowed[self.left[0]], "the request's grammar forbids the script"
        return np.arange(VOCABULARY) == self.left[0]

    def draft_masks(self, draft):
        return ()

    def rejects(self, token):
        assert not self.guide.rejects(token), "the request's guide turns the script down"
        return False

    def read(self, token, logprobs, last):
        assert token == self.left.pop(0)
        return self.guide.read(token, logprobs, last)


def dictate(journal, submit=EngineCore.submit):
    def scripted(core, request, listener, *keep):
        prompt = tokenizer().decode(list(request.prompt), skip_special_tokens=False)
        step, reply = script.reply(prompt)
        tokens = tokenizer().encode(reply + "<|im_end|>").ids

        def guide(*arguments):
            return Dictation(tokens, request.guide(*arguments))

        def listen(event):
            if getattr(event, "finish_reason", None):
                entry = {"step": step, "prompt": prompt, "tokens": len(request.prompt)}
                entry |= {"cached": job.usage.cached_tokens, "max_tokens": request.max_tokens}
                with journal.open("a") as file:
                    print(json.dumps(entry), file=file)
            listener(event)

        job = submit(core, evolve(request, guide=guide), listen, *keep)
        return job

    EngineCore.submit = scripted


if __name__ == "__main__":
    dictate(Path(sys.argv.pop(1)))
    main()
