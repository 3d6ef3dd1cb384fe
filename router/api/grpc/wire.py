"""Counts the values in an encoded message, without building them.

Two bytes can stand for an empty message that takes a hundred once it is parsed, so a request's
size alone does not bound its cost.
"""

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from hotstage.router.api.json_body import OBJECT_VALUES

VARINT, FIXED_64, DELIMITED, FIXED_32 = 0, 1, 2, 5
FIXED_BYTES = {FIXED_64: 8, FIXED_32: 4}
TEXTS = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
MAX_VARINT_BYTES = 10
CONTINUING_BYTES = bytes(range(0x80, 0x100))  # Every byte of a varint but its last.


def count_values(encoded: memoryview, kind: Descriptor, most: int) -> int:
    """Returns the number of values in a message, or stops at the first count over `most`."""
    values = at = 0
    while at < len(encoded) and values <= most:
        tag, at = _varint(encoded, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == DELIMITED:
            size, at = _varint(encoded, at)
            field = kind.fields_by_number.get(number)
            values += _values_within(encoded[at : at + size], field, most - values)
            at += size
        elif wire_type == VARINT:
            _, at = _varint(encoded, at)
        elif wire_type in FIXED_BYTES:
            at += FIXED_BYTES[wire_type]
        else:
            raise DecodeError
        values += 1
    return values


def _values_within(content: memoryview, field: FieldDescriptor | None, most: int) -> int:
    if field is None or field.type in TEXTS:
        return OBJECT_VALUES
    if field.message_type:
        return OBJECT_VALUES + count_values(content, field.message_type, most)
    return len(content.tobytes().translate(None, CONTINUING_BYTES))  # Packed whole numbers.


def _varint(encoded: memoryview, at: int) -> tuple[int, int]:
    """Returns the varint's value, and where the next item starts."""
    value = 0
    for count, byte in enumerate(encoded[at : at + MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, at + count + 1
    raise DecodeError
