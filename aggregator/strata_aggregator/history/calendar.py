"""The time by which history ages. A wall clock that is wrong for a moment must not expire all of it."""

DOUBT_SECONDS = 3600.0


class Calendar:
    def __init__(self, wall: float, steady: float) -> None:
        self._offset, self._believed_at = wall - steady, steady

    def now(self, wall: float, steady: float) -> float:
        """A leap ahead is believed only once it has lasted."""
        if wall - steady < self._offset + DOUBT_SECONDS or steady - self._believed_at > DOUBT_SECONDS:
            self._offset, self._believed_at = wall - steady, steady
        return steady + self._offset
