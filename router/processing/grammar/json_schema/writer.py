"""Writes the rules for a schema.

An object's rules are parametric: llguidance carries 64 bits from key to key. They record which
keys have been written, so that keys may come in any order, none twice, and none is forgotten.
"""

from dataclasses import dataclass

from hotstage.router import Json
from hotstage.router.processing.chat.tool_formats import SPACE
from hotstage.router.processing.grammar.json_schema import strings
from hotstage.router.processing.grammar.json_schema.faults import (
    Rigor,
    SchemaError,
    UnenforceableError,
)
from hotstage.router.processing.grammar.json_schema.nodes import read_schema
from hotstage.router.processing.grammar.json_schema.shapes import (
    Array,
    Demands,
    Object,
    Scalar,
    Shape,
    Shapes,
)
from hotstage.router.processing.grammar.json_schema.terminals import Terminals
from hotstage.router.processing.grammar.lark import Rules

STATE_BITS = 64


def write_schema(schema: Json, rigor: Rigor, rules: Rules, terminals: Terminals) -> str:
    """Adds the schema's rules, and returns the name of the first."""
    try:
        nodes, shapes = read_schema(schema, rigor, terminals), Shapes(rigor, terminals)
        if rigor is Rigor.STRICT:
            for node in nodes:
                shapes.check_one_of(node)
        root = (nodes[0],)
        possible = _possible_shapes(root, shapes)
        if root not in possible:
            raise SchemaError("no value fits it")
        return _Writer(possible, rigor, rules).write(root)
    except RecursionError:
        raise SchemaError("a pattern or an enum is nested too deeply") from None


def _possible_shapes(root: Demands, shapes: Shapes) -> dict[Demands, list[Shape]]:
    """The shapes of each part of a value, without those that would lead an answer to a dead end."""
    found: dict[Demands, list[Shape]] = {}
    queue = [root]
    for demands in queue:
        if demands not in found:
            found[demands] = list(shapes.of(demands))
            queue += [part for shape in found[demands] for part in shape.parts()]

    met: set[Demands] = set()

    def possible(demands: Demands) -> list[Shape]:
        return [shape for shape in found[demands] if shape.is_possible(met.__contains__)]

    size = -1
    while size != len(met):
        size = len(met)
        for demands in reversed(found):
            if demands not in met and possible(demands):
                met.add(demands)
    return {demands: possible(demands) for demands in found if demands in met}


@dataclass(frozen=True, slots=True)
class _Transition:
    """One key and its value, with the states in which it may be written."""

    member: str
    update: str  # The next state, in llguidance's syntax.
    condition: str = "true"
    is_counted: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class _Machine:
    """The state machine that accepts an object's keys."""

    steps: list[_Transition]
    may_go_on: str
    may_end: str
    counter: str = ""  # The range of bits that holds a count of keys, if there is one.


class _Writer:
    def __init__(self, shapes: dict[Demands, list[Shape]], rigor: Rigor, rules: Rules) -> None:
        self._shapes = shapes
        self._rigor = rigor
        self._rules = rules
        self._names = {demands: rules.new_name() for demands in shapes}
        self._comma = rules.terminal(f"/{SPACE},{SPACE}/")
        self._colon = rules.terminal(f"/{SPACE}:{SPACE}/")

    def write(self, root: Demands) -> str:
        for demands, shapes in self._shapes.items():
            choices = dict.fromkeys(map(self._expression, shapes))
            self._rules.define(self._names[demands], " | ".join(choices))
        return self._names[root]

    def _expression(self, shape: Shape) -> str:
        match shape:
            case Scalar(expression, is_terminal):
                return self._rules.terminal(expression) if is_terminal else expression
            case Array():
                return self._array(shape)
            case Object():
                return self._object(shape)

    def _brackets(self, opening: str, closing: str) -> tuple[str, str]:
        terminal = self._rules.terminal
        return terminal(rf"/\{opening}{SPACE}/"), terminal(rf"/{SPACE}\{closing}/")

    def _array(self, shape: Array) -> str:
        parts = shape.parts()
        blocked = [index for index, part in enumerate(parts) if part not in self._names]
        most = min([*blocked, *([] if shape.most is None else [shape.most])], default=None)
        opening, closing = self._brackets("[", "]")
        if most == 0:
            return f"{opening} {closing}"

        listed = max(len(shape.first_items), 1)  # The first item differs, in having no comma.
        items = ""
        if most is None or most > listed:
            counts = f"{max(shape.least - listed, 0)},{'' if most is None else most - listed}"
            items = f"({self._comma} {self._names[shape.other_items]}){{{counts}}}"
        for index in reversed(range(min(listed, most or listed))):
            item = f"{self._comma if index else ''} {self._names[parts[index]]} {items}"
            items = self._rules.named(item) + ("" if index < shape.least else "?")
        return f"{opening} {items} {closing}"

    def _object(self, shape: Object) -> str:
        members = {
            name: self._member(strings.exactly([name]), demands)
            for name, demands in shape.members.items()
            if demands in self._names
        }
        others = [self._member(*other) for other in shape.others.items() if other[1] in self._names]
        opening, closing = self._brackets("{", "}")
        empty = [] if shape.required or shape.least else [f"{opening} {closing}"]
        if shape.most == 0 or not (members or others):
            return f"{opening} {closing}"
        is_counted = shape.least > len(shape.required) or shape.most is not None
        if not (members or is_counted):  # A long map is cheaper to parse without a state.
            other = self._rules.named(" | ".join(others))
            return f"{opening} ({other} ({self._comma} {other})*)? {closing}"

        if is_counted or self._rigor is not Rigor.STRICT:
            machine = self._in_any_order(shape, members, others, is_counted)
        else:
            machine = _in_order(shape, members, others)
        return " | ".join([f"{opening} {self._run(machine, closing)}::0x0", *empty])

    def _member(self, key: str, demands: Demands) -> str:
        return f"{self._rules.terminal(key)} {self._colon} {self._names[demands]}"

    def _in_any_order(
        self, shape: Object, members: dict[str, str], others: list[str], is_counted: bool
    ) -> _Machine:
        """A machine whose state is a bit for each key, required ones first, and maybe a count."""
        names = sorted(members, key=lambda name: name not in shape.required)
        required = len(shape.required)
        least = max(shape.least - required, 0)
        most = None if shape.most is None else shape.most - required
        counter_bits = max(least, most or 0, 1).bit_length() if is_counted else 0
        # A key without a bit may be repeated, which is harmless unless keys are counted.
        tracked = min(len(names), STATE_BITS - counter_bits)
        may_repeat = bool(others) or tracked < len(names)
        if is_counted and (required > tracked or (may_repeat and least > 1)):
            self._rigor.drop(UnenforceableError("a grammar cannot count that many distinct keys"))
        counted = range(required, len(names) + len(others)) if is_counted else range(0)
        ordered = range(0)
        if required > tracked:
            # The required keys that get no bit are counted instead. They must keep their order
            # among themselves, or repeating one would pass for writing another.
            counter_bits = required.bit_length()
            counted = ordered = range(STATE_BITS - counter_bits, required)
            tracked = required = counted.start
            least, most = len(counted), None

        counter = f"[{STATE_BITS - counter_bits}:{STATE_BITS}]" if counter_bits else ""
        has_room = "true" if most is None else f"lt({counter}, {most})"
        steps = []
        for bit, member in enumerate([*(members[name] for name in names), *others]):
            update, condition = ("_", "true")
            if bit < tracked:
                update, condition = f"set_bit({bit})", f"bit_clear({bit})"
            if bit in ordered:
                condition = f"eq({counter}, {bit - ordered.start})"
            elif bit >= required:
                condition = f"and({condition}, {has_room})"
            steps.append(_Transition(member, update, condition, bit in counted))
        has_required = f"is_ones([0:{required}])" if required else "true"
        has_unused = "true" if may_repeat else f"not(is_ones([0:{tracked}]))"
        return _Machine(
            steps=steps,
            may_go_on=f"or(not({has_required}), and({has_unused}, {has_room}))",
            may_end=f"and({has_required}, ge({counter}, {least}))" if least else has_required,
            counter=counter,
        )

    def _run(self, machine: _Machine, closing: str) -> str:
        """Adds the machine's rules, and names the one for the rest of an object from a key on."""
        member, count, after = (self._rules.new_name() for _ in range(3))
        steps = (
            f"{step.member} {count if step.is_counted else after}::{step.update} "
            f"%if {step.condition}"
            for step in machine.steps
        )
        self._rules.define(f"{member}::_", "\n | ".join(steps))
        if machine.counter:
            # With only one choice, llguidance would take the rule for an alias, and not count.
            is_full = f"is_ones({machine.counter})"
            counting = f"{after}::incr({machine.counter}) %if not({is_full})"
            self._rules.define(f"{count}::_", f"{counting}\n | {after}::_ %if {is_full}")
        going_on = f"{self._comma} {member}::_ %if {machine.may_go_on}"
        self._rules.define(f"{after}::_", f"{going_on}\n | {closing} %if {machine.may_end}")
        return member


def _in_order(shape: Object, members: dict[str, str], others: list[str]) -> _Machine:
    """A machine whose state is the number of the schema's keys written or passed over."""
    steps, needed = [], 0
    for index, (name, member) in enumerate(members.items()):
        steps.append(_Transition(member, hex(index + 1), f"and(ge(_, {needed}), le(_, {index}))"))
        if name in shape.required:
            needed = index + 1
    has_required = f"ge(_, {needed})"
    steps += [_Transition(other, hex(len(members)), has_required) for other in others]
    may_go_on = "true" if others else f"lt(_, {len(members)})"
    return _Machine(steps=steps, may_go_on=may_go_on, may_end=has_required)
