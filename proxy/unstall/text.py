"""Make text from the wire safe for a terminal, a log, JSON and SQLite. Every layer may import this."""

MAX_NAME_CHARS = 200


def scrub(text: str) -> str:
    """Spell out each character that does not print. Scrubbing twice changes nothing more.

    Those are the escapes, newlines and direction marks that a terminal would act on, and the lone surrogates that
    stand for bytes which are not UTF-8.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def clip(name: str | None) -> str | None:
    """Scrub and bound a name that is to be kept, such as a model or a session. None if it is empty."""
    if not name:
        return None
    return scrub(name[:MAX_NAME_CHARS])[:MAX_NAME_CHARS]
