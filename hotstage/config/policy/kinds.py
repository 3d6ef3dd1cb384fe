"""What a kind of value is, and how to make lists, mappings and shorthands out of other kinds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

JsonSchema = dict[str, Any]
Place = tuple[str | int, ...]  # Keys and list positions, from the top of the file.


class PolicyError(ValueError):
    """A fault at a place in the file. Within a section, the place is relative to it."""

    def __init__(self, place: Place, message: str) -> None:
        super().__init__(message)
        self.place = place


@dataclass(frozen=True, slots=True)
class ValueKind:
    """A kind of value in a policy file: how it is read, stated in the JSON Schema and printed."""

    read: Callable[[Any], Any]  # Takes what was typed. It raises a ValueError with the cure.
    forms: list[JsonSchema]  # The schema allows any one of these.
    show: Callable[[Any], str] = str  # For `hotstage check`. It must hide secrets.
    unset: str | None = None  # What `hotstage check` prints for None, if anything.
    # Makes a field's value from what `read` returned, and from the value that this overrides.
    build: Callable[[Any, Any], Any] = lambda stated, inherited: stated
    # Only a value that groups keys may be blank, so that they can all be commented out. Any other
    # blank is an error, since the default could be the opposite of what was meant.
    may_be_blank: bool = False
    groups: tuple[type, ...] = ()  # If its keys are listed one by one, the types that declare them.

    @property
    def schema(self) -> JsonSchema:
        forms = [*self.forms, {"type": "null"}] if self.may_be_blank else self.forms
        return forms[0] if len(forms) == 1 else {"anyOf": forms}

    def read_at(self, step: str | int, typed: object) -> Any:
        """Reads a value that lies one step further into the file, and adds that to any error."""
        try:
            return self.read({} if typed is None and self.may_be_blank else typed)
        except ValueError as error:
            place = error.place if isinstance(error, PolicyError) else ()
            raise PolicyError((step, *place), str(error)) from None


def list_of(item: ValueKind) -> ValueKind:
    def read(typed: object) -> tuple[Any, ...]:
        if not isinstance(typed, list):
            raise ValueError("expected a list, with `- ` before each item")
        return tuple(item.read_at(index, one) for index, one in enumerate(typed))

    return ValueKind(
        read,
        [{"type": "array", "items": item.schema}],
        show=lambda items: "; ".join(map(item.show, items)),
        build=lambda stated, _: tuple(item.build(one, None) for one in stated),
    )


def one_or_more(item: ValueKind) -> ValueKind:
    """A list of alternatives that is not empty. A single one needs no brackets."""
    items = not_empty(list_of(item), minItems=1)
    kind = or_shorthand(items, item, lambda typed: typed if isinstance(typed, list) else [typed])
    return replace(kind, show=lambda alternatives: " or ".join(map(item.show, alternatives)))


def by_name(name: ValueKind, item: ValueKind) -> ValueKind:
    """A mapping whose keys are names that the operator chooses."""

    def read(typed: object) -> dict[str, Any]:
        if not isinstance(typed, dict):
            raise ValueError("expected names with values, each as `NAME: ...`")
        return {name.read_at(str(key), key): item.read_at(str(key), typed[key]) for key in typed}

    return ValueKind(
        read,
        [{"type": "object", "propertyNames": name.schema, "additionalProperties": item.schema}],
        show=lambda items: "; ".join(f"{key}: {item.show(one)}" for key, one in items.items()),
        build=lambda stated, _: {key: item.build(one, None) for key, one in stated.items()},
    )


def not_empty(kind: ValueKind, **limit: int) -> ValueKind:
    """A list or a mapping with at least one item. `limit` says so in JSON Schema's words."""

    def read(typed: object) -> Any:
        if not (items := kind.read(typed)):
            raise ValueError("needs a value")
        return items

    return replace(kind, read=read, forms=[kind.schema | limit])


def or_shorthand(kind: ValueKind, short: ValueKind, expand: Callable[[Any], object]) -> ValueKind:
    """Also takes a value of the kind `short`. `expand` spells that out, and passes the rest on."""
    forms = kind.forms + short.forms
    return replace(kind, read=lambda typed: kind.read(expand(typed)), forms=forms)


def or_blank(kind: ValueKind) -> ValueKind:
    return replace(kind, may_be_blank=True)
