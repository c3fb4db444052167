"""Made-up values for the synthetic loads."""

import random

SYLLABLES = "ka lo mi ré sun dö ve an tor é la ni ø bel ra 音 楽 ст ва the of night".split()  # noqa: SIM905


def words(rnd: random.Random, most: int) -> str:
    return " ".join(
        "".join(rnd.choices(SYLLABLES, k=rnd.randint(1, 3))).title() for _ in range(rnd.randint(1, most))
    )


def maybe(rnd: random.Random, chance: float, value):
    return value if rnd.random() < chance else None


def date(rnd: random.Random) -> str:
    return f"{rnd.randint(1950, 2025)}-{rnd.randint(1, 12):02}-{rnd.randint(1, 28):02}"[
        : rnd.choice([4, 7, 10])
    ]
