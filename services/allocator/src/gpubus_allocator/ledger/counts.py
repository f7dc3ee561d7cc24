"""Counts in two levels, which keep nothing of what has fallen to zero."""

from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")

Counts = dict[K, dict[T, int]]


def count(counts: Counts[K, T], key: K, item: T, change: int) -> None:
    items = counts.setdefault(key, {})
    if total := items.get(item, 0) + change:
        items[item] = total
    else:
        del items[item]
        if not items:
            del counts[key]
