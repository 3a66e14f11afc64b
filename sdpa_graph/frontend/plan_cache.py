"""A bounded, thread-safe map from keys to built graphs."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from sdpa_graph.backends.cache_folder import publish
from sdpa_graph.enums import heur_mode
from sdpa_graph.frontend.graph import Graph
from sdpa_graph.frontend.handles import HandleLike, device_name_of
from sdpa_graph.frontend.serialization import PlanRecord
from sdpa_graph.frontend.stages import DEFAULT_MODES, as_modes
from sdpa_graph.limits import MAX_STORED_BYTES
from sdpa_graph.planning.binaries import KernelCache
from sdpa_graph.planning.filters import NO_FILTERS, Filters
from sdpa_graph.stored import Stored

_ALIASES_PER_GRAPH = 4
_Key = tuple[int, Filters | None]


def _key_of(graph: Graph, filters: Filters) -> _Key:
    """A graph's own key leaves out its filters, which decide its plan too. None is quicker to hash on every hit."""
    return graph.key(), None if filters == NO_FILTERS else filters


class _StoredPlans(Stored):
    FORMAT = "plan_cache"
    plans: list[PlanRecord]  # the least recently used first
    binaries: dict[str, bytes]


class PlanCacheStats(NamedTuple):
    hits: int
    misses: int  # the builds that it started
    evictions: int
    size: int


class PlanCache:
    """Keeps the `maxsize` most recently used graphs. A key covers the device, so one cache may serve several."""

    def __init__(self, maxsize: int = 256, modes: Sequence[heur_mode] = DEFAULT_MODES) -> None:
        if maxsize < 1:
            raise ValueError(f"maxsize is {maxsize}, but must be at least 1")
        self._maxsize, self._modes = maxsize, as_modes(modes)
        self._lock = threading.Lock()
        self._graphs: OrderedDict[_Key, Graph] = OrderedDict()
        self._aliases: dict[Hashable, _Key] = {}  # from a caller's keys to the graphs'
        self._building: dict[_Key, Future[Graph]] = {}
        self._hits = self._misses = self._evictions = 0

    def get(self, graph: Graph) -> Graph:
        """The built graph with this one's key and filters: this one, on a miss. Its pack is keyed by UIDs."""
        key = _key_of(graph, graph._filters)
        with self._lock:
            if found := self._hit(key):
                return found
            if pending := self._building.get(key):
                self._hits += 1
            else:
                self._misses += 1
                mine = self._building[key] = Future[Graph]()
        if pending:
            return pending.result()
        try:
            graph.build(self._modes)
            self._keep(key, graph)
            mine.set_result(graph)
        except BaseException as error:
            mine.set_exception(error)
            raise
        finally:
            with self._lock:
                del self._building[key]
        return graph

    def lookup(self, key: Hashable, declare: Callable[[], Graph], handle: HandleLike = None) -> Graph:
        """As `get(declare())`, but a hit declares nothing. `key` must settle all that `declare` does on a device.

        `handle` is the one that `declare` gives its graph.
        """
        alias = device_name_of(handle), key
        with self._lock:
            if found := self._hit(self._aliases.get(alias)):
                return found
        declared = declare()
        graph = self.get(declared)
        with self._lock:
            self._aliases[alias] = _key_of(declared, declared._filters)
            if len(self._aliases) > _ALIASES_PER_GRAPH * self._maxsize:
                del self._aliases[next(iter(self._aliases))]
        return graph

    def stats(self) -> PlanCacheStats:
        with self._lock:
            return PlanCacheStats(self._hits, self._misses, self._evictions, len(self._graphs))

    def clear(self) -> None:
        with self._lock:
            self._graphs.clear()
            self._aliases.clear()

    def __len__(self) -> int:
        return len(self._graphs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every graph with its machine code. A reader sees the old file or the new, never a part."""
        with self._lock:
            entries = list(self._graphs.items())
        binaries: dict[str, bytes] = {}
        plans = [graph._record(binaries, filters or NO_FILTERS) for (_, filters), graph in entries]
        publish(Path(path), _StoredPlans(plans=plans, binaries=binaries).dump())

    def load(self, path: str | os.PathLike[str], handle: HandleLike = None) -> None:
        """Add a saved cache's graphs, built for the handle's device. The file holds machine code: trust its source."""
        with open(path, "rb") as file:
            stored = _StoredPlans.load(file.read(MAX_STORED_BYTES + 1))
        shared = KernelCache()
        shared._add(stored.binaries)
        for record in stored.plans[-self._maxsize :]:
            graph = Graph(handle=handle, kernel_cache=shared)
            graph._restore(record, {})
            self._keep(_key_of(graph, record.filters), graph)

    def _hit(self, key: _Key | None) -> Graph | None:
        if key is None or key not in self._graphs:
            return None
        self._hits += 1
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def _keep(self, key: _Key, graph: Graph) -> None:
        with self._lock:
            self._graphs[key] = graph
            if len(self._graphs) > self._maxsize:
                self._graphs.popitem(last=False)
                self._evictions += 1
