'''Declares a key of the policy file. Everything else about the key follows from that.

A key is a field of a dataclass under `Startup`, if it needs a restart, or else under `Policy`:

    max_requests: int = 4096
    """Open requests of the class on a router. More get 429."""

The field gives the key's name and default, and its docstring is what an editor shows. A `str`, an
`int`, a `bool` or a `Literal` is read as a word, a count, a flag or a choice. Any other field names
its kind of value, as in `Annotated[int, Key(SIZE)]`.
'''

from collections.abc import Collection, Iterator, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from functools import partial
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from hotstage.config.policy import values
from hotstage.config.policy.kinds import PolicyError, ValueKind, or_blank, or_shorthand
from hotstage.config.policy.names import suggest
from hotstage.config.policy.quantities import COUNT

Stated = dict[str, Any]  # The keys that a section of the file gives, by name, with values read.
Section = TypeVar("Section")


@dataclass(frozen=True, slots=True)
class Key:
    """An annotation, for what a field's name and type do not say about its key."""

    kind: ValueKind | None = None
    name: str = ""  # Left out, it is the field's name without a unit (`_s` or `_bytes`).
    # `hotstage plan` simulates the key, or it cannot change a plan. The report names the others.
    planned: bool = False


class DeclaredKey(NamedTuple):
    """All that a field says about its key."""

    name: str
    kind: ValueKind
    planned: bool
    default: Any  # MISSING if the key is required.
    owner: type
    attribute: str


class KeyValue(NamedTuple):
    """A key with its value. The path names the key within its groups, as in `model.id`."""

    path: str
    key: DeclaredKey
    value: Any

    @property
    def shown(self) -> str | None:
        return self.key.kind.unset if self.value is None else self.key.kind.show(self.value)


def keys_of(*owners: type) -> dict[str, DeclaredKey]:
    """The keys that these dataclasses declare. A group that is in two has the keys of both."""
    keys: dict[str, DeclaredKey] = {}
    for owner in owners:
        for field in fields(owner):
            is_annotated = get_origin(field.type) is Annotated
            hint, key = get_args(field.type) if is_annotated else (field.type, Key())
            name = key.name or field.name.removesuffix("_s").removesuffix("_bytes")
            kind = key.kind or _plain_kind(hint)
            if name in keys:
                assert kind.groups, f"{name} is declared twice."
                kind = or_blank(group(*keys[name].kind.groups, *kind.groups))
            default = field.default if field.default_factory is MISSING else field.default_factory()
            keys[name] = DeclaredKey(name, kind, key.planned, default, owner, field.name)
    return keys


def section(*owners: type, holds_api_keys: bool = False, **limits: int) -> ValueKind:
    """The keys of a dataclass as one value, which is printed on one line and compared whole."""
    return ValueKind(
        partial(read_keys, keys_of(*owners), holds_api_keys=holds_api_keys),
        [{"$ref": owners, **limits}],  # schema.py writes out the definition.
        show=lambda value: ", ".join(phrases(value)),
        build=partial(build, owners[0]),
    )


def group(*owners: type) -> ValueKind:
    """A section whose keys are printed and compared one by one."""
    return replace(section(*owners), groups=owners)


def or_one_value(kind: ValueKind, short: ValueKind, *names: str) -> ValueKind:
    """A section that may be written as one plain value, which then goes to each of these keys."""
    return or_shorthand(
        kind, short, lambda typed: dict.fromkeys(names, typed) if isinstance(typed, str) else typed
    )


def read_keys(keys: dict[str, DeclaredKey], typed: object, holds_api_keys: bool = False) -> Stated:
    if not isinstance(typed, dict):
        raise PolicyError((), f"expected keys with values, such as `{next(iter(keys))}: ...`")
    for name, value in typed.items():
        if name in keys:
            if value is None and not keys[name].kind.may_be_blank:
                raise PolicyError((name,), "needs a value; give one, or remove the key")
        elif value is None and holds_api_keys:  # As in `{api_key: one, two}`.
            raise ValueError(
                "has an unknown key with no value (not shown, as it may be an API key); "
                "put a space after each colon, and [ ] around a list"
            )
        else:
            cure = suggest(str(name), keys, plural="keys here")
            raise PolicyError((str(name),), f"unknown key; {cure}")

    stated = {}
    for name, key in keys.items():
        if typed.get(name) is not None:
            stated[name] = key.kind.read_at(name, typed[name])
        elif key.default is MISSING:
            raise PolicyError((name,), "is required")
    return stated


def build(owner: type[Section], stated: Stated, inherited: Any = None) -> Section:
    """The dataclass with the stated keys. The others are those of `inherited`, or the defaults."""
    changes = {
        key.attribute: key.kind.build(stated[name], getattr(inherited, key.attribute, None))
        for name, key in keys_of(owner).items()
        if name in stated
    }
    return owner(**changes) if inherited is None else replace(inherited, **changes)


def key_values(section: object, prefix: str = "") -> Iterator[KeyValue]:
    """Each key of a dataclass, with its value. A group gives its own keys in its place."""
    for name, key in keys_of(type(section)).items():
        value = getattr(section, key.attribute)
        if key.kind.groups:
            yield from key_values(value, f"{prefix}{name}.")
        else:
            yield KeyValue(prefix + name, key, value)


def phrases(
    section: object, wording: Mapping[str, str] = {}, always: Collection[str] = ()
) -> list[str]:
    """A phrase for each key that is not at its default, or that is to be shown `always`.

    The keys that have a format in `wording` come first, in that order. Others read NAME VALUE.
    """
    shown = {
        one.path: one.shown
        for one in key_values(section)
        if one.value != one.key.default or one.path in always
    }
    formats = {**wording, **{path: path + " {}" for path in shown if path not in wording}}
    return [text.format(shown[path]) for path, text in formats.items() if path in shown]


def _plain_kind(hint: Any) -> ValueKind:
    if NoneType in get_args(hint):
        hint = get_args(hint)[0]
    if get_origin(hint) is Literal:
        return values.choice(*get_args(hint))
    return {str: values.WORD, int: COUNT, bool: values.FLAG}[hint]
