"""Hand one item to many readers, so that a bug in one stops neither the others nor traffic."""

import logging
from collections.abc import Callable

logger = logging.getLogger(__name__)


class Readers[T]:
    def __init__(self) -> None:
        self._readers: list[Callable[[T], None]] = []
        self._reported: set[tuple[int, type[Exception]]] = set()

    def add(self, reader: Callable[[T], None]) -> None:
        self._readers.append(reader)

    def tell(self, item: T) -> None:
        for position, reader in enumerate(self._readers):
            try:
                reader(item)
            except Exception as error:
                if (position, type(error)) not in self._reported:
                    self._reported.add((position, type(error)))
                    name = getattr(reader, "__qualname__", type(reader).__name__)
                    logger.exception("a bug in %s; traffic is not affected", name, extra={"event": "reporter_bug"})
