"""What can be wrong with a schema, and the one rule for what then happens."""

from enum import Enum, auto

from hotstage.router.processing.class_threads import stop_if_abandoned

MAX_STEPS = 400_000  # A few seconds of work.
CHARACTERS_PER_STEP = 20


class SchemaError(Exception):
    """The message says what is wrong, in a few words."""


class UnenforceableError(SchemaError):
    """A keyword is valid, but no grammar of ours can hold an answer to it."""


class MalformedError(SchemaError):
    """A keyword has a value that JSON Schema does not allow."""


class Rigor(Enum):
    """Which faulty keywords are dropped from a schema. Any other fault refuses the schema."""

    STRICT = auto()  # None.
    LOOSE = auto()  # Those that cannot be enforced.
    FORGIVING = auto()  # Malformed ones too, since callers often pass on tools that others wrote.

    def drop(self, error: UnenforceableError | MalformedError) -> None:
        """Raises the error unless its keyword may be dropped. The rest of the schema holds."""
        if self is Rigor.STRICT or (self is Rigor.LOOSE and isinstance(error, MalformedError)):
            raise error


class Budget:
    """Bounds the work on one request's schemas, which can be exponential in their size."""

    def __init__(self, error_type: type[SchemaError]) -> None:
        self._error_type = error_type
        self._steps_left = MAX_STEPS

    def top_up(self, steps: int) -> None:
        """Makes sure that at least this many steps are left."""
        self._steps_left = max(self._steps_left, steps)

    def spend(self, steps: int) -> None:
        stop_if_abandoned()
        self._steps_left -= steps
        if self._steps_left < 0:
            raise self._error_type("it is too complex")

    def spend_on(self, regex: str) -> str:
        """Pays for a regex by its length, and returns it."""
        self.spend(len(regex) // CHARACTERS_PER_STEP)
        return regex
