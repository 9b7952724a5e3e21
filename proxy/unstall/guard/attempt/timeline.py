"""The steps of a request, or of one of its attempts."""

from unstall.records.lifecycle import Step

MAX_STEPS = 64


class Timeline:
    def __init__(self, began: float, whole: "Timeline | None" = None) -> None:
        """`whole` is the request's timeline, which gets each step of an attempt's too."""
        self.began = began
        self._whole = whole
        self._steps: list[Step] = []

    def add(self, now: float, what: str) -> None:
        """Past the cap, the first steps and the last one are kept."""
        del self._steps[MAX_STEPS - 1 :]
        self._steps.append(Step(round(now - self.began, 3), what))
        if self._whole:
            self._whole.add(now, what)

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(self._steps)
