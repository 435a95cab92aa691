"""A program that tries grammars: one JSON string a line in, its error or "" out.

Some schemas overflow llguidance's stack, and a thread could be neither stopped nor survived.
It imports nothing of Hocket's, so that it starts at once.
"""

import json
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import stack_size

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

SECONDS = 5
_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # less than a shard has, so what passes here is safe there


def _try(grammar: str) -> str:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher.get_error()


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
    stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        for line in sys.stdin:
            signal.setitimer(signal.ITIMER_PROF, SECONDS)  # of CPU time, and then it ends this
            print(json.dumps(thread.submit(_try, json.loads(line)).result()), flush=True)


if __name__ == "__main__":
    main()
