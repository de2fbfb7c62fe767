"""The watch conditions of MindInsight 1.0, as wlab's own."""

import struct

from google.protobuf.unknown_fields import UnknownFieldSet

from wlab.protocol import debug_grpc_pb2 as pb

# By number. Our version of the proto ends at 1, and 2 is an overflow flag that only Ascend hardware has.
_PLAIN = {0: "nan", 1: "inf"}
_COMPARISONS = {
    3: "max >",
    4: "max <",
    5: "min >",
    6: "min <",
    7: "spread >",
    8: "spread <",
    9: "signed-mean >",
    10: "signed-mean <",
}
_VALUE_FIELD, _FIXED_32 = 2, 5  # `float value = 2`, which our version lacks too, and its wire type


def condition_of(given: pb.WatchCondition) -> str | None:
    """The condition as a `Watchpoint` holds it, or None if wlab cannot test it."""
    if given.condition not in _COMPARISONS:
        return _PLAIN.get(given.condition)
    threshold = 0.0  # which proto3 leaves out
    for field in UnknownFieldSet(given):  # type: ignore[attr-defined]
        if (field.field_number, field.wire_type) == (_VALUE_FIELD, _FIXED_32):
            (threshold,) = struct.unpack("<f", struct.pack("<I", field.data))
    return f"{_COMPARISONS[given.condition]} {threshold!r}".removesuffix(".0")
