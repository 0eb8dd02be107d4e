"""Makers of column values. Each takes a `random.Random`, and favours the edges of its type."""

import json
import uuid
from datetime import datetime, timedelta
from decimal import Decimal

ODD_TEXTS = [
    "",
    " padded ",
    "0042",
    "NULL",
    "null",
    "AAEC",
    "2024-06-13",
    'say "hi", it\'s 100%',
    "back\\slash\\n",
    "two\nlines\r\n\tand a tab",
    "Zoë Ünal",
    "日本語 🦆",
    "line\u2028separator\x85\x1f",
    '{"a": [1, null]}',
]
EDGE_MOMENTS = [
    datetime(1970, 1, 1),
    datetime(1969, 12, 31, 23, 59, 59, 999_999),
    datetime(1970, 1, 2, 9, 5, 0, 250_000),  # small enough to pass for another unit
    datetime(2024, 2, 29, 23, 59, 59, 999_999),
    datetime(1000, 1, 1),
    datetime(9999, 12, 31),
]


def one_of(*choices):
    return lambda rng: rng.choice(choices)


def sometimes(special, make):
    return lambda rng: special if rng.random() < 0.15 else make(rng)


def integer(low, high):
    return lambda rng: rng.choice([low, high, 0, rng.randint(0, 100), rng.randint(low, high)])


def signed(bits):
    return integer(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def unsigned(bits):
    return integer(0, 2**bits - 1)


def decimal(precision, scale):
    unscaled = integer(1 - 10**precision, 10**precision - 1)
    return lambda rng: Decimal(f"{unscaled(rng)}E-{scale}")


def decimal_of_any_scale(rng):
    return decimal(12, rng.randint(0, 9))(rng)


def double(rng):
    return rng.choice([0.0, 0.1, 1e300, -2.5e-300, rng.uniform(-1e6, 1e6)])


def text(rng):
    return rng.choice(ODD_TEXTS)


def binary(rng):
    return rng.choice([b"", b"\x00", b"\xfb\xff\xfe", b"text", rng.randbytes(20)])


def large_text(rng):
    """Random, so that PostgreSQL cannot compress it enough to keep it inside its row."""
    return rng.randbytes(rng.choices([10, 3_000, 200_000], weights=[4, 15, 1])[0]).hex()


def large_binary(rng):
    return rng.randbytes(rng.choice([10, 5_000, 5_000]))


def identifier(rng):
    return uuid.UUID(int=rng.getrandbits(128), version=4)


def document(rng):
    return json.dumps(rng.choice([{}, [1, None, True], {"a": {"b": [1.5]}, "text": text(rng)}, "word", 7]))


def array(make, lengths=(0, 1, 3)):
    return lambda rng: [sometimes(None, make)(rng) for _ in range(rng.choice(lengths))]


def timestamp(digits):
    def make(rng):
        usual = datetime(1950, 1, 1) + timedelta(microseconds=rng.randrange(150 * 365 * 86_400 * 10**6))
        moment = rng.choice(EDGE_MOMENTS) if rng.random() < 0.3 else usual
        return moment.replace(microsecond=moment.microsecond - moment.microsecond % 10 ** (6 - digits))

    return make


def zoned_timestamp(rng):
    """Within the years that MySQL's TIMESTAMP holds."""
    moment = datetime(1971, 1, 1) + timedelta(microseconds=rng.randrange(60 * 365 * 86_400 * 10**6))
    return f"{moment}{rng.choice(['+00:00', '+05:45', '-08:00'])}"


def date(rng):
    return timestamp(0)(rng).date()


def time(digits):
    return lambda rng: timestamp(digits)(rng).time()
