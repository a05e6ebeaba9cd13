"""Gathering large values that many ranks have in common, or that stay the same from one call to the next."""

import json
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any

from paddle_ucx.distributed.coordinator import Coordinator
from paddle_ucx.distributed.messages import Sendable


def digest_of(text: str) -> str:
    return blake2b(text.encode(), digest_size=10).hexdigest()


def text_of(value: Sendable) -> str:
    return json.dumps(value, separators=(",", ":"))


def gather_distinct(
    coordinator: Coordinator,
    task: str,
    texts: Callable[[], Sequence[str]],
    combine: Callable[[list[list[Any]]], Sequence[Sendable]],
    known: dict[str, Any] | None = None,
) -> Any:
    """As `Coordinator.scatter`, with several JSON texts from each rank. Rank 0 fetches each text only once.

    `combine` gets their values by rank, with one object for equal texts, and must not change them. In `known`
    rank 0 keeps them for the next call. They go by their digests, so none can be stale.
    """
    values = {} if known is None else known
    own: dict[str, str] = {}
    by_rank: list[list[str]] = []

    def send_digests() -> list[str]:
        listed = [(digest_of(text), text) for text in texts()]
        own.update(listed)
        return [digest for digest, _ in listed]

    def ask_for_new(digests: list[list[str]]) -> Sequence[Sendable]:
        by_rank.extend(digests)
        senders = {digest: rank for rank in reversed(range(len(digests))) for digest in digests[rank]}
        for digest in values.keys() - senders.keys():
            del values[digest]
        values.update({digest: json.loads(text) for digest, text in own.items() if digest not in values})
        wanted: list[list[str]] = [[] for _ in digests]
        for digest in senders.keys() - values.keys():
            wanted[senders[digest]].append(digest)
        if any(wanted):
            return [{"send": digests} for digests in wanted]
        return [{"answer": answer} for answer in answer_all([])]

    def answer_all(sent: list[dict[str, str]]) -> Sequence[Sendable]:
        values.update({digest: json.loads(text) for new in sent for digest, text in new.items()})
        return combine([[values[digest] for digest in digests] for digests in by_rank])

    reply: Any = coordinator.scatter(task, send_digests, ask_for_new)
    if "answer" in reply:
        return reply["answer"]
    return coordinator.scatter(task, lambda: {digest: own[digest] for digest in reply["send"]}, answer_all)
