"""Says which JSON schemas of a folder Hocket accepts, and whether their replies are valid.

    python -m scripts.survey_schemas FOLDER [--walks 4] [--tokenizer tokenizer.json]

Each `*.json` file under the folder is a schema. A reply is a random walk through the token masks,
so no model is needed, and `jsonschema` judges it. It exits with 1 if a reply is invalid.
"""

import argparse
import asyncio
import json
import re
import sys
from collections import Counter
from pathlib import Path
from random import Random

from llguidance import LLMatcher, LLTokenizer

from hocket.chat.replies import ReplyForm
from hocket.chat.tools import ChatOptions
from hocket.grammar.checker import Checker
from hocket.grammar.demand import read_demand
from hocket.grammar.lark import write_grammar
from hocket.runtime.errors import InvalidRequestError
from tests.support.schemas import Vocabulary, faults, walk

LONGEST_REPLY = 2000  # bytes
_PARTICULARS = re.compile(r"^json_schema: |at '.*?', | \d+|'.*'|/.*/|\n.*", re.DOTALL)


async def grammar_of(text: str, checker: Checker) -> str:
    """As the engine makes it."""
    demand = read_demand({"json_schema": text}, ChatOptions())
    assert demand
    grammar = write_grammar(demand, ReplyForm(), lambda _: None)
    await checker.check(demand.blame, grammar)
    return grammar


def judge(schema: object, start: LLMatcher, random: Random, words: Vocabulary) -> tuple[str, str]:
    """What became of one walk, and the details."""
    try:
        reply = walk(start, random, LONGEST_REPLY, words)
    except AssertionError as error:
        return "failed in mid-reply", str(error)
    if reply is None:
        return "unfinished", ""
    try:
        found = faults(schema, reply)
    except Exception as error:  # Such as a pattern that Python cannot read.
        return "not judged", repr(error)
    return ("invalid", f"{found[0][:200]}: {reply}") if found else ("valid", "")


async def survey(files: list[Path], walks: int, words: Vocabulary) -> bool:
    checker = Checker()
    refusals: Counter[str] = Counter()
    replies: Counter[str] = Counter()
    for file in files:
        text = file.read_text("utf-8-sig")
        try:
            grammar = await grammar_of(text, checker)
        except InvalidRequestError as error:
            refusals[_PARTICULARS.sub("", str(error))[:70]] += 1
            print(f"{file}: refused: {str(error)[:300]!r}")
            continue
        start = LLMatcher(words.tokenizer, grammar, log_level=0) if walks else None
        for seed in range(walks):
            assert start
            outcome, details = judge(json.loads(text), start, Random(f"{file.name} {seed}"), words)
            replies[outcome] += 1
            if details:
                print(f"{file}: {outcome}: {details[:600]!r}")
    checker.close()
    accepted = len(files) - refusals.total()
    print(f"\nAccepted {accepted} of {len(files)} ({accepted / len(files):.1%})")
    for reason, count in refusals.most_common():
        print(f"{count:6} {reason!r}")
    print("Replies:", dict(replies.most_common()))
    return not replies["invalid"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--walks", type=int, default=4, help="replies for each schema")
    parser.add_argument("--tokenizer", default="byte", help="by default, each byte is a token")
    arguments = parser.parse_args()
    if not (files := sorted(arguments.folder.rglob("*.json"))):
        parser.error(f"{arguments.folder} holds no *.json file")
    words = Vocabulary(LLTokenizer(arguments.tokenizer))
    sys.exit(not asyncio.run(survey(files, arguments.walks, words)))


if __name__ == "__main__":
    main()
