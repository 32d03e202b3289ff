"""Seeded traces of a support agent, as OpenAI chat messages. One in five repeats a call."""

import json
import random
from pathlib import Path

TEXT = """order customer account refund invoice delivery was is has been for with and that your we can will
not address payment card item price total date status please check confirm update change policy within days"""
WORDS = TEXT.split()


def make_sentences(rng: random.Random, count: int) -> str:
    return " ".join(" ".join(rng.choices(WORDS, k=12)).capitalize() + "." for _ in range(count))


def make_exchange(rng: random.Random, number: int, repeats: int) -> list[dict]:
    order = f"A-{rng.randrange(10**8)}"
    items = [
        {"sku": rng.randrange(10**6), "name": make_sentences(rng, 1), "cents": rng.randrange(9999)}
        for _ in range(6)
    ]
    tool = "update_order" if number % 4 == 3 else "get_order"
    messages = [{"role": "user", "content": f"{make_sentences(rng, 2)} It is order {order}."}]
    for repeat in range(repeats):
        call = {"id": f"call-{number}-{repeat}", "type": "function"}
        call["function"] = {"name": tool, "arguments": json.dumps({"order_id": order})}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps({"items": items})})
    return [*messages, {"role": "assistant", "content": make_sentences(rng, 5)}]


def write_traces(directory: Path, count: int, kilobytes: int) -> Path:
    if directory.exists():
        return directory
    directory.mkdir()
    for index in range(count):
        rng = random.Random(index)
        messages = [{"role": "system", "content": make_sentences(rng, 40)}]
        size = len(json.dumps(messages))
        while size < kilobytes * 1000 - 900:
            more = make_exchange(rng, len(messages) // 4, 2 if len(messages) == 1 and index % 5 == 0 else 1)
            messages += more
            size += len(json.dumps(more))
        (directory / f"run-{index:05}.json").write_text(json.dumps(messages))
    return directory
