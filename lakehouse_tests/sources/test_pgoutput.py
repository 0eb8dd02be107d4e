"""The decoder of pgoutput's messages, against a plain model of them."""

import json
import random
import struct

import pytest

from lakehouse.formats import pgoutput

NAMES, UNCHANGED = ["id", "a", None, "b"], object()


def encoded(kind, row):
    def value(one):
        if one is None or one is UNCHANGED:
            return b"n" if one is None else b"u"
        return b"t" + struct.pack(">i", len(one.encode())) + one.encode()

    return kind + struct.pack(">h", len(row)) + b"".join(map(value, row))


def change(rng):
    """Return a message, and the op and row of each change that it stands for."""
    old, new = ([rng.choice("12"), *rng.choices([None, "", "né\0t", "x" * 300], k=3)] for _ in range(2))
    key_only, left_out = [old[0], None, None, None], [new[0], UNCHANGED, *new[2:]]
    moves = old[0] != new[0]
    return rng.choice(
        [
            (b"I1234" + encoded(b"N", new), [("I", new)]),
            (b"D1234" + encoded(b"K", key_only), [("D", key_only)]),
            (b"U1234" + encoded(b"N", left_out), [("U", left_out)]),
            (b"U1234" + encoded(b"O", old) + encoded(b"N", new), [("D", old), ("I", new)] if moves else [("U", new)]),
            (
                b"U1234" + encoded(b"K", key_only) + encoded(b"N", left_out),
                [("D", key_only), ("I", left_out)] if moves else [("U", left_out)],
            ),
        ]
    )


@pytest.mark.parametrize("seed", range(30))
def test_changes_are_those_that_were_encoded(seed):
    rng = random.Random(seed)
    messages, meant = zip(*(change(rng) for _ in range(rng.choice([1, 2, 40]))), strict=True)
    begins = [b"B" + struct.pack(">qqi", number, 0, 0) for number in range(len(messages))]
    found = pgoutput.changes(messages, begins, NAMES, ["id"], 0).to_pylist()
    for row in found:
        row |= dict.fromkeys(json.loads(row.get("_cdc_unchanged") or "[]"), UNCHANGED)
    expected = [
        (number, op, row[0], row[1], row[3], len(one) == 2) for number, one in enumerate(meant) for op, row in one
    ]
    shown = ("_cdc_commit", "_cdc_op", "id", "a", "b")
    assert [(*(row[name] for name in shown), bool(row.get("_cdc_position"))) for row in found] == expected
