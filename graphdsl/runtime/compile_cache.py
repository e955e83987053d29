"""The cache that keeps compiled programs in a folder, for later processes."""

from graphdsl.formats import disk


def use_compile_cache(folder: disk.PathLike) -> None:
    """Keeps compiled programs in `folder`, so that a later process need not compile them again.

    This turns on JAX's own cache, for the whole process. The files hold machine code, which JAX
    runs: use only a folder that nobody else can write to.
    """
    from graphdsl.runtime.xla import link  # it imports JAX

    path = disk.as_path(folder).absolute()
    with disk.writing(path):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    link.cache_programs_in(str(path))
