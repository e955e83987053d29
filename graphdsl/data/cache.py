"""The caches, which keep the first complete pass over a dataset."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from graphdsl.data.elements import listed
from graphdsl.data.handles import Dummy, DummyHandle, Handle
from graphdsl.data.recipes import AT_ONCE, DatasetOp, Place, Read, Reads, Recipe, Stage, detached
from graphdsl.data.stores import Draft, FileStore, MemoryStore, Pass
from graphdsl.errors import GraphError
from graphdsl.host.context import RunContext
from graphdsl.host.items import END, blames_value
from graphdsl.host.op import HostOp, Opaque, unboxed
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import ValueFault, handles
from graphdsl.ir.opdef.fields import SideInput, result
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType


class _Progress(NamedTuple):
    given: int = 0
    computed: int = 0
    """The elements that the source has given. They are fewer while a pass catches up."""
    is_spoiled: bool = False
    """Whether an element has failed, so that this pass must not fill the cache."""
    is_cached: bool = False
    """Whether this pass is the one in the cache."""


class _Cached(Stage):
    """A place has the source's place, and then the one at which the source's pass began.

    A checkpoint does not hold the cache. A pass that finds none computes again from that beginning,
    which gives the same elements, in the same order and with the same random numbers.
    """

    KIND = "cache"

    store: MemoryStore | FileStore

    def start(self, before: Place | None = None) -> Place:
        is_cached = before is not None and _Progress(*before.own).is_cached
        if before and is_cached:
            origin = before.sources[1]
        else:
            origin = self.source.start(before.sources[0] if before else None)
        return Place(_Progress(is_cached=is_cached), (origin, origin), self.store.known())

    def read(self, place: Place, count: int, run: RunContext) -> Read:
        progress, (source, origin), live = _Progress(*place.own), place.sources, place.live
        if live is None and not progress.is_spoiled:
            try:
                live = self.store.opened(run)
            except GraphError as error:
                return (), error, place
            progress, source = progress._replace(computed=0), detached(origin)
        if not isinstance(live, Pass):
            return self._computed(Place(progress, (source, origin), live), count, run)
        elements = live.elements(progress.given, count)
        progress = _Progress(progress.given + len(elements), is_cached=True)
        return elements, None if elements else END, Place(progress, (source, origin), live)

    def _computed(self, place: Place, count: int, run: RunContext) -> Read:
        progress, (source, origin) = place.own, place.sources
        draft: Draft | None = place.live
        behind = progress.given - progress.computed
        elements, halt, source = self.source.read(source, min(behind, AT_ONCE) or count, run)
        computed = progress.computed + len(elements) + (behind > 0 and blames_value(halt))
        if blames_value(halt) or (draft and draft.count != progress.computed):
            draft = None
        try:
            if draft and elements:
                draft.add(elements)
            if draft and (halt is END or computed == self.source.count):
                draft.finish()
        except GraphError as error:  # the job can go on with no cache
            return (), error, Place(progress._replace(is_spoiled=True), place.sources)
        is_cached = draft is not None and (progress.is_cached or draft.is_finished)
        progress = _Progress(max(progress.given, computed), computed, draft is None, is_cached)
        return () if behind else elements, halt, Place(progress, (source, origin), draft)


class _CacheHandle(Dummy):
    def __init__(self) -> None:
        self.store: MemoryStore | None = MemoryStore()

    def __repr__(self) -> str:
        return "<memory cache>"


class _Deleter(Opaque):
    DTYPE = dtypes.variant


class DummyMemoryCache(DummyHandle):
    """A placeholder cache handle. Each dataset that is given it makes a cache of its own."""


class AnonymousMemoryCache(Handle):
    """A new and empty cache in each run, which all the datasets that are given it share."""

    deleter: Output = result()

    def infer(self) -> Sequence[TensorType]:
        return [TensorType(dtypes.resource, ()), TensorType(dtypes.variant, ())]

    def kernel(self, run: RunContext, at: Operation) -> Sequence[Array]:
        return [_CacheHandle().boxed(), _Deleter().boxed()]


class DeleteMemoryCache(HostOp):
    """Detaches a handle from its cache. Datasets that already have the cache keep it."""

    EFFECTS = "writes"

    handle: SideInput
    deleter: SideInput

    def infer(self) -> Sequence[TensorType]:
        handles(dtypes.resource, self.handle)
        handles(dtypes.variant, self.deleter)
        return []

    def kernel(
        self, run: RunContext, at: Operation, handle: Array, deleter: Array
    ) -> Sequence[Array]:
        if isinstance(found := unboxed(handle, Dummy, "a cache"), _CacheHandle):
            found.store = None
        return ()


class _Caches(Reads, family=True):
    filename: SideInput

    def check(self) -> None:
        super().check()
        handles(dtypes.string, self.filename)

    @staticmethod
    def cached(at: Operation, source: Recipe, filename: Array, memory: MemoryStore) -> Recipe:
        if "\0" in (prefix := os.fsdecode(filename.item())):
            raise ValueFault(f"{prefix!r} cannot be a file's name")
        store = FileStore(prefix, listed(source.components)) if prefix else memory
        return _Cached(at=at, source=source, store=store)


class CacheDataset(DatasetOp, _Caches):
    """Keeps the first complete pass over a dataset in memory, or in a file, for later passes."""

    def recipe(self, run: RunContext, at: Operation, source: Recipe, filename: Array) -> Recipe:
        return self.cached(at, source, filename, MemoryStore())


class _WithHandle(_Caches, family=True):
    cache: SideInput


class CacheDatasetV2(DatasetOp, _WithHandle):
    """`CacheDataset` with the cache behind the handle `cache`, or its own for a dummy handle."""

    def check(self) -> None:
        super().check()
        handles(dtypes.resource, self.cache)

    def recipe(
        self, run: RunContext, at: Operation, source: Recipe, filename: Array, cache: Array
    ) -> Recipe:
        handle = unboxed(cache, Dummy, "a cache")
        shared = handle.store if isinstance(handle, _CacheHandle) else None
        return self.cached(at, source, filename, shared or MemoryStore())
