"""Drives a file with a KV cache as an app does: it prefills a prompt, and decodes what follows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from quant.data.ports import Language, Ports
from quant.ir.grid import Array

MAX_DECODED = 32  # positions of a row; each is a pass over all the weights

Cache = dict[str, Array]
Call = Callable[[Ports, list[Array]], list[Array]]  # runs one signature


def decoded_count(length: int) -> int:
    """How many of a row's last positions are decoded, and so have logits."""
    return min(length - length // 4, MAX_DECODED)


def decode_row(language: Language, slots: int, call: Call, ids: Array, count: int) -> Array:
    """The logits that follow each of the row's last `count` tokens, [1, count, vocabulary]."""
    ids, decode = ids.ravel(), language.scoring
    assert decode.logits is not None
    start, cache = prefilled(language, slots, call, ids[: len(ids) - count])
    logits = []
    for position in range(start, len(ids)):
        outputs = call(decode, decode.feed(ids[position : position + 1], position, cache))
        cache = _cache(decode, outputs)
        logits.append(outputs[decode.logits])
    return np.concatenate(logits[-count:], axis=1)


def prefilled(language: Language, slots: int, call: Call, ids: Array) -> tuple[int, Cache | None]:
    """How many of the tokens the prefills took, and the cache after them."""
    done, cache = 0, None
    while done < len(ids) and (ports := prefill_for(language, slots - done, len(ids) - done)):
        chunk = ids[done : done + (ports.length or 0)]
        cache = _cache(ports, call(ports, ports.feed(padded(ports, chunk), done, cache)))
        done += len(chunk)
    return done, cache


def prefill_for(language: Language, room: int, count: int) -> Ports | None:
    """The shortest that takes all the tokens, or else the longest that the cache has room for."""
    fitting: Sequence[Ports] = [p for p in language.prefills if (p.length or 0) <= room]
    enough = [ports for ports in fitting if (ports.length or 0) >= count]
    return enough[0] if enough else fitting[-1] if fitting else None


def padded(ports: Ports, ids: Array) -> Array:
    """The padding's slots stay hidden until later tokens overwrite them."""
    return np.pad(ids[: ports.length], (0, max((ports.length or 0) - len(ids), 0)))


def _cache(ports: Ports, outputs: list[Array]) -> Cache:
    return {name: outputs[place] for name, (_, place) in ports.caches.items()}
