"""Generated customer reviews, five new ones, and a customer who changes a rating."""

import csv
import io
import random

CHANGED_REVIEW = "R1002"
HEADLINES = {1: "Broke at once", 2: "Disappointing", 3: "Does the job", 4: "Good value", 5: "Could not be better"}


def _review(op: str, committed: str, number: int, stars: int, category: str) -> list[object]:
    chance = random.Random(number)
    product, votes = chance.randrange(100, 140), chance.randrange(20)
    body = f'"{HEADLINES[stars]}", in short.\nOrdered twice.'
    return [
        *(op, committed, "US", chance.randrange(10**7, 10**8), f"R{number}", f"B{product:09}", product * 7919),
        *(f"{category.replace('_', ' ')} item {product}", stars, chance.randint(0, votes), votes, "N", "Y"),
        *(HEADLINES[stars], body, committed[:10], committed[:4], category),
    ]


def _csv(rows: list[list[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def full_load() -> dict[str, str]:
    chance = random.Random(0)
    rows = [
        _review(
            "I", "2024-06-01 08:00:00", number, chance.choice([1, 2, 3, 4, 4, 5, 5]), chance.choice(["Books", "Toys"])
        )
        for number in range(1, 201)
    ]
    return {"LOAD00000001.csv": _csv(rows)}


def new_reviews() -> dict[str, str]:
    stars = enumerate([5, 3, 2, 5, 4], start=1001)
    return {
        "20240612-100100000.csv": _csv(
            [_review("I", "2024-06-12 10:00:00", n, s, "Industrial_Supplies") for n, s in stars]
        )
    }


def changed_rating() -> dict[str, str]:
    return {"20240613-090100000.csv": _csv([_review("U", "2024-06-13 09:00:00", 1002, 5, "Industrial_Supplies")])}
