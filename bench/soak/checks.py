"""How a scenario says what it found."""


class Broken(Exception):
    """A promise did not hold."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Broken(otherwise)
