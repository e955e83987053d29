"""The memory cache."""

from collections.abc import Sequence

from graphdsl.data.handles import Dummy, DummyHandle, Handle
from graphdsl.data.recipes import Cursor, DatasetOp, Element, Over, Reads, Recipe
from graphdsl.data.sources import Counting
from graphdsl.host.context import RunContext
from graphdsl.host.op import HostOp, Opaque, unboxed
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import ValueFault, handles
from graphdsl.ir.opdef.fields import SideInput, result
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType

NO_FILES = "a cache in files is not supported, so the file name must be empty"


class _Store:
    elements: list[Element] | None = None
    """The elements of the first complete pass, or None until a pass completes."""


class _CacheHandle(Dummy):
    def __init__(self) -> None:
        self.store: _Store | None = _Store()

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


class _Writing(Over):
    """A pass that records its elements, and fills the cache if it is the first to complete."""

    def __init__(self, recipe: Recipe, store: _Store) -> None:
        super().__init__(recipe.start())
        self._count, self._store, self._elements = recipe.count, store, list[Element]()

    def next(self, run: RunContext) -> Element | None:
        if (element := self.source.next(run)) is not None:
            self._elements.append(element)
        if self._store.elements is None and (element is None or len(self._elements) == self._count):
            self._store.elements = self._elements
        return element


class _Caches(Reads, family=True):
    filename: SideInput

    def check(self) -> None:
        super().check()
        handles(dtypes.string, self.filename)

    @staticmethod
    def cached(source: Recipe, filename: Array, store: _Store) -> Recipe:
        if filename[()]:
            raise ValueFault(NO_FILES)

        def start() -> Cursor:
            if (kept := store.elements) is None:
                return _Writing(source, store)
            return Counting(len(kept), kept.__getitem__)

        return Recipe(source.components, source.count, start)


class CacheDataset(DatasetOp, _Caches):
    """Keeps the first complete pass over a dataset in memory, and serves later passes from it."""

    def recipe(self, run: RunContext, at: Operation, source: Recipe, filename: Array) -> Recipe:
        return self.cached(source, filename, _Store())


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
        return self.cached(source, filename, shared or _Store())
