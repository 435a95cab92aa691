"""Both ends of a hand-off, in which a sequence's blocks move from a prefill to a decode replica.

The decode side reserves blocks first. Then the router tells both sides to move them. What moves
is what the last token needs: a window's pages, and one state.
"""

from itertools import count

from hocket.runtime.cache.manager import CacheManager
from hocket.runtime.messages import Arrived, Move, Reserved, Transfer
from hocket.runtime.scheduling.sequence import Sequence, Status
from hocket.runtime.scheduling.table import SequenceTable


class Handoffs:
    def __init__(self, table: SequenceTable, cache: CacheManager, max_tokens: int) -> None:
        """Reserved blocks cannot be preempted, so reserving stops at `max_tokens` in transit."""
        self._table = table
        self._cache = cache
        self._max_tokens = max_tokens
        self._numbers = count()
        self._transfers: dict[int, Sequence] = {}

    @property
    def in_flight(self) -> bool:
        return bool(self._transfers)

    def reserve(self, sequence: Sequence) -> Reserved | None:
        """Blocks for a waiting sequence's KV, or None if it must wait on."""
        table = self._table
        in_transit = [*table.having(Status.RESERVED), *table.having(Status.RECEIVING)]
        if sum(len(other.tokens) for other in in_transit) >= self._max_tokens:
            return None
        hit = self._cache.find_transfer_hit(sequence.scope, sequence.tokens)
        if not table.allocate(sequence, hit):
            return None
        table.set_status(sequence, Status.RESERVED)
        return Reserved(sequence.request.id, len(hit.path))

    def start(self, sequence: Sequence, move: Move) -> Transfer:
        """Until `finish`, the transfer holds the blocks, whatever happens to their request."""
        number = next(self._numbers)
        self._transfers[number] = sequence
        sequence.in_transfer = True
        if sequence.incoming:
            self._table.set_status(sequence, Status.RECEIVING)
        position = len(sequence.tokens) - 1
        blocks = self._cache.blocks_to_move(sequence.lease, move.first_page, position)
        return Transfer(number, move.link, blocks, move.peer)

    def finish(self, number: int, whole: bool) -> Arrived | None:
        sequence = self._transfers.pop(number)
        sequence.in_transfer = False
        if sequence.status is Status.FINISHED:
            self._table.drain()
            return None
        sequence.incoming = False
        if whole:
            sequence.computed = len(sequence.tokens) - 1
            self._table.set_status(sequence, Status.RECEIVED)
        else:  # To compute its KV here, it needs other pages of its windows, and another state.
            self._table.set_status(sequence, Status.WAITING)
        return Arrived(sequence.request.id, whole)

    def cancel(self, sequence: Sequence) -> None:
        """Its KV will not be sent, so it becomes an ordinary sequence."""
        sequence.incoming = False
        if sequence.status is Status.RESERVED:
            self._table.set_status(sequence, Status.WAITING)
