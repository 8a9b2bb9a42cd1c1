import threading
import time
from contextlib import ExitStack

import httpx
import openai
import pytest

from magnitude.engine.runner import Runner
from magnitude.server import Server
from tests.support.fake_model import fake_model

HELLO = [{"role": "user", "content": "Hello"}]
HELLO_PROMPT = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
REPLY = "Hi, wörld 🌍!"
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
# The openai client warns that its completions API is old.
ALLOW_COMPLETIONS = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class Site(ExitStack):
    """A real server on a free loopback port, with clients for it."""

    def __init__(self, model, api_key=None, **runner_options):
        super().__init__()
        self.model = model
        self.runner = self.enter_context(Runner(model, **runner_options))
        self.server = self.enter_context(Server("127.0.0.1", 0, api_key))
        self.server.serve(self.runner)
        self.address = ("127.0.0.1", httpx.URL(self.server.url).port)
        # There is no TLS here, and loading certificates would be most of a test's time.
        options = {"trust_env": False, "verify": False, "timeout": 30}
        self.http = self.enter_context(httpx.Client(base_url=self.server.url, **options))
        self.client = self.enter_context(
            openai.OpenAI(
                base_url=f"{self.server.url}/v1",
                api_key=api_key or "unused",
                max_retries=0,
                http_client=openai.DefaultHttpxClient(**options),
            )
        )

    def chat(self, **fields):
        return self.client.chat.completions.create(**{"model": "m", "messages": HELLO, **fields})

    def complete(self, prompt="Once", **fields):
        return self.client.completions.create(model="m", prompt=prompt, **fields)

    def hold_engine(self):
        """Blocks the engine in its next step. Returns two events: it is there; let it go."""
        held, released = threading.Event(), threading.Event()
        self.model.plan.before_step = lambda spans: (held.set(), released.wait())
        self.callback(released.set)
        return held, released


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return True


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda model, **options: stack.enter_context(Site(model, **options))


@pytest.fixture(scope="package")
def scripted():
    with Site(fake_model(REPLY, name="owner/fake")) as site:
        yield site


@pytest.fixture(scope="package")
def babbling():
    """Writes random letters until it is stopped."""
    with Site(fake_model(context=96, sampling={"temperature": 0.8})) as site:
        yield site
