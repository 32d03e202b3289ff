"""The floor: posts each trace and reads the reply, 16 at a time, with the standard library alone."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import Request, urlopen


def post_trace(file: Path) -> object:
    body = json.dumps({"model": "any", "messages": [{"role": "user", "content": file.read_text()}]}).encode()
    with urlopen(Request(f"{sys.argv[2]}/chat/completions", body)) as response:
        return json.load(response)


with ThreadPoolExecutor(16) as pool:
    list(pool.map(post_trace, sorted(Path(sys.argv[1]).iterdir())))
