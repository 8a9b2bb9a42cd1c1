"""The cost of a whole round of drafting, in plain steps, through two servers of one model.

    python -m benchmarks.random_drafter Qwen3.8-27B-DFlash2 DRAFTER --flat
    magnitude serve MODEL --draft none --port 8001 &
    magnitude serve MODEL --draft DRAFTER --port 8002 &
    python -m benchmarks.gpu_drafting http://127.0.0.1:8001 http://127.0.0.1:8002

The server chooses what to draft, and would soon stop using a drafter with random weights. So the
requests allow only the 16 tokens that a flat drafter offers, and sample hot enough that the noise,
which it shares, mostly decides among them. The cost of a round is real; its gain is not.
"""

import argparse
import re
from statistics import median

from benchmarks.served import CLIENT, stream

OPTIONS = {"tools": [], "temperature": 2, "top_k": 20, "top_p": 1}
OPTIONS |= {"logit_bias": dict.fromkeys(range(16), 100)}
MESSAGES = [{"role": "user", "content": "Go on."}]


def counted(url: str, kind: str) -> float:
    metrics = CLIENT.get(f"{url}/metrics").raise_for_status().text
    return sum(map(float, re.findall(rf'_total{{.*kind="{kind}".*}} (\S+)', metrics)))


def one_request(url: str, tokens: int, seed: int) -> tuple[float, float, float]:
    """A round's milliseconds, and the draft tokens that it verifies and keeps."""
    kinds = "drafted", "accepted"
    before = [counted(url, kind) for kind in kinds]
    timing = stream(url, MESSAGES, tokens, OPTIONS | {"seed": seed})
    drafted, kept = (counted(url, kind) - was for kind, was in zip(kinds, before, strict=True))
    rounds = (timed := timing.output_tokens - 1) - kept
    return 1e3 * timed / timing.rate / rounds, drafted / rounds, kept / rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plain", metavar="URL", help="the server without drafts")
    parser.add_argument("drafting", metavar="URL")
    parser.add_argument("--generate", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3, help="after one that is not counted")
    args = parser.parse_args()
    _, *runs = (
        [*one_request(args.plain, args.generate, n), *one_request(args.drafting, args.generate, n)]
        for n in range(1 + args.rounds)
    )
    plain, _, _, whole, drafted, kept = map(median, zip(*runs, strict=True))
    print(f"A plain step takes {plain:.2f} ms, and a round {whole:.2f}: {whole / plain:.3f} steps.")
    print(f"It verifies {drafted:.1f} draft tokens, and keeps {kept:.1f}.")


if __name__ == "__main__":
    main()
