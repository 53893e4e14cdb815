"""Has a framework hold conversations, and prints what its user gets for each prompt as JSON.

Usage: call_NAME.py URL CONVERSATIONS [stream], where CONVERSATIONS is a JSON list of lists of prompts.
"""

import asyncio
import json
import sys


def main(converse):
    url, conversations, stream = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3:] == ["stream"]

    async def all_answers():
        return [[answer async for answer in converse(url, prompts, stream)] for prompts in conversations]

    print(json.dumps(asyncio.run(all_answers())))
