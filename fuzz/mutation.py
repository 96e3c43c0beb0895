"""Changes to JSON that leave it JSON. Changes to its bytes seldom get past the syntax check."""

import json
import math

NUMBERS = [0, -1, 3, 33, 255, *(1 << bits for bits in (0, 1, 6, 20, 31, 32, 62, 63, 64, 2000)), 0.5, 1e299, 1e-320]
TEXTS = ["", "0", "..", "/", "\0", "\ud800", "²", "c", "x" * 300, "<M8[s]", "<m8", ">c8", "|b1", "<f2", "|S3"]
OTHERS = [*TEXTS, None, True, math.nan, math.inf, [], [[]], {}]


def mutate_json(data, random):
    """Replace, repeat or remove one value. Raises ValueError unless `data` is JSON with a value in it."""
    document = json.loads(data)
    slots = list(_slots(document))
    if not slots:
        raise ValueError("there is nothing to change")
    holder, key = random.choice(slots)
    other_holder, other_key = random.choice(slots)
    match random.randrange(8):
        case 0:
            del holder[key]
        case 1 if isinstance(holder, list):
            holder.append(holder[key])
        case 2:
            holder[key] = json.loads(json.dumps(other_holder[other_key]))
        case 3 if isinstance(holder, list):
            holder[:] = [random.choice(NUMBERS)] * len(holder)
        case 4 | 5:
            holder[key] = random.choice(OTHERS)
        case _:
            holder[key] = random.choice(NUMBERS)
    return json.dumps(document).encode()


def _slots(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _slots(value[key])
