"""Follows Markdown's code fences and spans in an answer, since a call inside one is only quoted."""

_SHORTEST_FENCE = 3


class Fences:
    def __init__(self) -> None:
        self._fence = ""
        """The run that opened the block that the text is in."""
        self._span = 0
        """The length of the run of backticks that opened a span in this line."""
        self._run = ""
        self._starts_line = True
        """Whether the line has only indentation and marks of lists before `_run`."""
        self._opened_here = False

    @property
    def inside(self) -> bool:
        fence, span = self._after_run()
        return bool(fence or span)

    def add(self, text: str) -> None:
        for character in text:
            if self._run and character != self._run[0]:
                opens = not self._fence
                self._fence, self._span = self._after_run()
                self._opened_here |= opens and bool(self._fence)
                self._run, self._starts_line = "", False
            if character in "`~":
                # No fence is longer than this, and a long run must not cost its square.
                self._run = self._run[:63] + character
            elif character == "\n":
                self._span, self._starts_line, self._opened_here = 0, True, False
            elif character not in " \t>-*+.0123456789":
                self._starts_line = False

    def _after_run(self) -> tuple[str, int]:
        run = self._run
        if self._fence:
            closes = (self._starts_line or self._opened_here) and run.startswith(self._fence)
            return "" if closes else self._fence, 0
        if len(run) >= _SHORTEST_FENCE and not self._span and (self._starts_line or "`" in run):
            return run, 0
        if "`" not in run:
            return "", self._span
        return "", 0 if self._span == len(run) else self._span or len(run)
