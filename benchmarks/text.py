"""A long English text that every Python has: the language reference behind `help()`."""

from pydoc_data.topics import topics


def long_text(characters: int) -> str:
    """The reference has about 350,000 characters, so a longer text starts over.

    Its wording changes a little with Python's version.
    """
    paragraphs = (
        " ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")
    )
    text = "\n\n".join(dict.fromkeys(paragraphs))  # Topics quote each other.
    return (text * (1 + characters // len(text)))[:characters]
