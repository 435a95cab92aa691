"""A program that tries grammars: one and its seconds in, its error or "" out, in frames of JSON.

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

_WALK = 16  # bytes, since some grammars prove too large only once they are followed
_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # less than a shard has, so what passes here is safe there


def _try(grammar: str) -> str:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=limits)
    for _ in range(_WALK):
        allowed = int.from_bytes(matcher.compute_bitmask()[:16], "little")  # of ASCII
        if matcher.is_error() or not allowed:
            break
        matcher.consume_token((allowed & -allowed).bit_length() - 1)
    return matcher.get_error()


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
    stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        while size := int.from_bytes(sys.stdin.buffer.read(4)):
            grammar, seconds = json.loads(sys.stdin.buffer.read(size))
            signal.setitimer(signal.ITIMER_PROF, seconds)  # of CPU time, and then it ends this
            error = thread.submit(_try, grammar).result()
            signal.setitimer(signal.ITIMER_PROF, 0)
            answer = json.dumps(error).encode()
            sys.stdout.buffer.write(len(answer).to_bytes(4) + answer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
