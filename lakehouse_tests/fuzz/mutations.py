"""Ways to damage bytes, words and JSON."""

import json
import re

ODD_BYTES = [b'"', b'"', b'""', b",", b";", b"\t", b"|", b"\n", b"\r", b"\r\n", b" ", b"\\", b"\0", b"\x1a", b"\xff"]
ODD_BYTES += [b"{", b"}", b"[", b"]", b"(", b")", b"'", b":", b".", b"-", b"e", b"0", b"\x7f", b"\x80", b"\xff" * 9]
ODD_BYTES += [text.encode() for text in ("é", "\ufeff", "\u2028", "\xa0", "²", "\u0663", "İ", "\U0001f600", "sep=")]
ODD_WORDS = [b"", b"0", b"-1", b"39", b"2147483648", b"9223372036854775808", b"1e999", b"1e-999999999", b"0.5"]
ODD_WORDS += [b"9" * 5000, b"NaN", b"null", b"NULL", b"true", b"infinity", b"op", b"id", b"_cdc_line", b"\\ud800"]
ODD_JSON = [None, True, 0, -1, 39, 2**31, 2**63, -(2**63), 10**40, 1.5, float("inf"), float("nan"), "", "x", "AQ=="]
ODD_JSON += ["\ud800", "\0", "{}", '{"$date": []}', "array", "struct", "bytes", "-1", "99999", "Decimal", "Date"]
ODD_JSON += [[], [None], [[1, 2]], [[]], {}, {"a": 1}, {"": 1}, {"scale": 9**9, "value": "AQ=="}, {"wkb": []}]
ODD_JSON += [{"scale": -9999, "value": "AQ=="}, {"$numberDecimal": "+1"}, {"$numberDouble": "NaN"}, "9" * 8000]
EDITS = ["byte", "bit", "insert", "insert", "drop", "copy", "word", "word", "word", "wrap", "repeat", "cut"]
DEEP = "deep"
WORD = re.compile(rb"\w+")


def damaged(content, chance):
    """Return the bytes after a few edits."""
    for _ in range(chance.choice([1, 1, 2, 4])):
        content = _edited(content, chance)
    return content


def _edited(content, chance):
    start = chance.randint(0, len(content))
    end = start + chance.choice([1, 1, 2, 8, 40])
    words = list(WORD.finditer(content))
    match chance.choice(EDITS):
        case "byte":
            new, end = chance.randbytes(1), start + 1
        case "bit":
            new, end = bytes(byte ^ 1 << chance.randrange(8) for byte in content[start : start + 1]), start + 1
        case "insert":
            new, end = chance.choice(ODD_BYTES), start
        case "copy":
            new, end = content[chance.randint(0, len(content)) :][: end - start], start
        case "word" if words:
            start, end = chance.choice(words).span()
            new = chance.choice([chance.choice(ODD_WORDS), chance.choice(words)[0]])
        case "wrap" if words:
            start, end = chance.choice(words).span()
            (opening, closing), depth = (
                chance.choice([(b"(", b")"), (b"[", b"]"), (b"{", b"}")]),
                chance.choice([1, 2000]),
            )
            new = opening * depth + content[start:end] + closing * depth
        case "repeat":  # for work that grows faster than its input
            new = chance.choice([content[start:end][:8], chance.choice(ODD_BYTES)]) * chance.choice([3, 300, 3000])
        case "cut":
            new, end = b"", len(content)
        case _:
            new = b""
    return content[:start] + new + content[end:]


def overwritten(content, chance):
    """Return the bytes with a few replaced. A binary file keeps its offsets, so the damage is met deeper in.

    At times none is, since a checksum rightly refuses nearly all damage.
    """
    result = bytearray(content)
    for _ in range(chance.choice([0, 1, 1, 3])):
        place = chance.randrange(len(result))
        result[place] = chance.choice([chance.randrange(256), result[place] ^ 1 << chance.randrange(8), 0, 255])
    return bytes(result)


def with_odd_json(value, chance, rate=0.04):
    """Return the JSON value with a few of its parts replaced or left out."""
    if chance.random() < rate:
        return DEEP if chance.random() < 0.15 else chance.choice(ODD_JSON)
    if isinstance(value, dict):
        return {name: with_odd_json(part, chance, rate) for name, part in value.items() if chance.random() > rate / 3}
    return [with_odd_json(item, chance, rate) for item in value] if isinstance(value, list) else value


def as_json(value, chance):
    """Return the value as JSON, with deep nesting for each `DEEP`, on either side of Python's own limit."""
    opening, closing = chance.choice([("[", "]"), ('{"a":', "}"), ('{"type":"array","field":"v","items":', "}")])
    depth = chance.choice([3, 70, chance.randrange(1100), chance.randrange(960, 1000)])
    return json.dumps(value).replace(f'"{DEEP}"', opening * depth + '{"type":"int32"}' + closing * depth).encode()
