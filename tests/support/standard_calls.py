"""Random calls of the array API standard's functions, a few of which break its rules.

Arguments are NumPy arrays and dtypes, for a test to convert for each library.
"""

import math
import operator

import numpy as np

SIGNED = ["int8", "int16", "int32", "int64"]
INTEGER = [*SIGNED, "uint8", "uint16", "uint32", "uint64"]
FLOAT, COMPLEX = ["float32", "float64"], ["complex64", "complex128"]
REAL, INEXACT = INTEGER + FLOAT * 4, FLOAT + COMPLEX
NUMERIC = REAL + COMPLEX * 4
ANY = [*NUMERIC, "bool", "bool"]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0]


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.is_wild = self.rng.random() < 0.4
        """Whether this call may yet break a rule. It breaks one at most, so its error is known."""
        self.has_slipped = False

    def pick(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def flag(self):
        return self.pick(False, True)

    def slips(self):
        if not self.is_wild or self.rng.random() > 0.3:
            return False
        self.is_wild, self.has_slipped = False, True
        return True

    def dtype(self, names=ANY):
        return np.dtype(self.pick(*(ANY if self.slips() else names)))

    def akin(self, x):
        """A dtype that promotes with that of `x`."""
        kinds = {"b": ["bool"], "i": SIGNED, "u": INTEGER[4:]}
        return self.dtype(kinds.get(x.dtype.kind, INEXACT))

    def shape(self, least=0, most=3):
        rank = least - 1 if least > 1 and self.slips() else self.integer(least, most)
        if self.has_slipped:  # a size of 0 or 1 could be a second fault
            return tuple(self.integer(2, 4) for _ in range(rank))
        return tuple(self.pick(0, 1, 1, 2, 2, 3, 3, 4, 5) for _ in range(rank))

    def alike(self, shape, axis=None):
        """The same shape, but for one axis."""
        if self.slips():
            return self.shape()
        free = axis is not None and shape and axis % len(shape)
        return tuple(self.integer(0, 3) if i is free else n for i, n in enumerate(shape))

    def narrower(self, shape):
        """A shape that broadcasts to this one."""
        return tuple(self.pick(n, n, 1) for n in self.alike(shape))[self.integer(0, 1) :]

    def array(self, dtype=ANY, shape=None, least=0, special=True):
        """`special` says whether it may have NaNs and infinities, or for which kind of dtype."""
        dtype = dtype if isinstance(dtype, np.dtype) else self.dtype(dtype)
        shape = self.shape(least) if shape is None else shape
        x = np.asarray(self.rng.integers(-3, 4, shape))
        if dtype.kind not in "fc":
            return np.asarray(x > 0 if dtype.kind == "b" else x).astype(dtype)
        x, share = x.astype(dtype), self.pick(0, 0.3) * (special is True or special == dtype.kind)
        for part in (x.real, x.imag) if dtype.kind == "c" else (x,):
            plain, odd = self.rng.integers(-4, 5, shape) / 2, self.rng.choice(SPECIAL, shape)
            part[...] = np.where(self.rng.random(shape) < share, odd, plain)
        return x

    def scalar(self, dtype):
        return self.integer(0, 3) if dtype.kind == "u" else self.array(dtype, ()).item()

    def axis(self, x, added=0):
        """A scalar has none, and gets None."""
        rank = x.ndim + added
        if self.slips():
            return self.pick(max(rank, 1), -max(rank, 1) - 1)
        return self.integer(-rank, rank - 1) if rank else None

    def axes(self, x, count=None):
        chosen = self.rng.permutation(x.ndim)[: self.integer(0, x.ndim) if count is None else count]
        axes = tuple(int(axis) - self.pick(0, x.ndim) for axis in chosen)
        return (*axes, self.pick(*axes, x.ndim + 1)) if self.slips() else axes

    def any_axes(self, x):
        return self.pick(None, self.axis(x), self.axes(x))

    def indices(self, size, shape):
        reach = size + self.slips()
        shape = shape if size else (0, *shape[1:])
        return np.asarray(self.rng.integers(-reach, max(reach, 1), shape), self.pick(*SIGNED))

    def some(self, **options):
        return {name: value for name, value in options.items() if self.rng.random() < 0.7}

    def basic_key(self, x):
        def item(n):
            bounds = [self.pick(None, self.integer(-n, max(n - 1, 0))) for _ in range(2)]
            index = n if self.slips() else self.integer(-n, max(n - 1, 0))
            return self.pick(index, *[slice(*bounds, self.pick(None, 2, -1, -2))] * 2)

        key = [*map(item, x.shape), *[self.pick(0, 1.5, ...)] * self.slips()]
        if self.flag():
            start = self.integer(0, len(key))
            key[start : self.integer(start, len(key))] = [...]
        if self.flag():
            key.insert(self.integer(0, len(key)), None)
        return tuple(key)

    def key(self, x):
        kind = self.pick("basic", "basic", "mask", "arrays")
        if kind == "mask":
            shape = self.alike(x.shape[: self.integer(0, x.ndim)])
            return self.array(["bool"], tuple(self.pick(n, n, n, n, 0) for n in shape))
        shape = self.shape(most=2)
        arrays = tuple(self.indices(n, self.narrower(shape)) for n in x.shape)
        return arrays if kind == "arrays" and x.size else self.basic_key(x)


def call(*args, **kwargs):
    return args, kwargs


def on(dtypes=ANY, least=0, special=True):
    """Makes a drawer of calls from a function of a Draw and a first array."""
    return lambda rest: lambda g: rest(g, g.array(dtypes, least=least, special=special))


def reduction(dtypes, special=True, **more):
    def rest(g, x):
        options = {name: draw(g, x) for name, draw in more.items()}
        return call(x, **g.some(axis=g.any_axes(x), keepdims=g.flag(), **options))

    return on(dtypes, special=special)(rest)


def wider(g, x):
    """None, or a dtype of the same kind that holds `x`."""
    dtype = np.promote_types(x.dtype, g.akin(x))
    return g.pick(None, dtype) if dtype.kind == x.dtype.kind else None


def filled(g):
    dtype = g.dtype()
    return call(g.shape(), g.scalar(dtype), **g.some(dtype=dtype))


def spaced(g):
    dtype = g.dtype(INEXACT)
    ends = [g.array(dtype, (), special=False).item() for _ in range(2)]
    options = {"dtype": dtype} if dtype.kind in "fc" and g.flag() else {}
    return call(*ends, g.integer(-g.slips(), 5), **g.some(endpoint=g.flag()), **options)


def counted(g):
    scale = g.pick(1, 0.5)
    dtype = np.dtype(g.pick(*(SIGNED + FLOAT if scale == 1 else FLOAT)))
    numbers = [g.integer(-5, 5) * scale, g.integer(-5, 5) * scale, g.pick(1, 2, -1, -3) * scale]
    return call(*numbers[: g.integer(1, 3)], **g.some(dtype=dtype))


def joined(g, x):
    axis = g.pick(None, g.axis(x), g.axis(x))
    others = [g.array(g.akin(x), g.alike(x.shape, axis)) for _ in range(g.integer(0, 2))]
    return call(g.pick(list, tuple)([x, *others]), axis=axis)


def reshaped(g, x):
    shape = [*map(int, g.rng.permutation(g.alike(x.shape))), *[1] * g.flag()]
    shape[:2] = [g.pick(math.prod(shape[:2]), -1 if x.size else math.prod(shape[:2]))]
    return call(x, tuple(shape), **g.some(copy=True))


def repeated(g, x):
    axis = g.pick(None, g.axis(x))
    size = x.size if axis is None or not x.ndim else x.shape[axis % x.ndim]
    counts = g.rng.integers(0, 4, g.alike([g.pick(size, 1)])).astype(g.dtype(SIGNED))
    return call(x, g.pick(g.integer(-g.slips(), 3), counts), axis=axis)


def rolled(g, x):
    axes = g.axes(x)
    several = call(x, g.pick(1, tuple(g.integer(-6, 6) for _ in axes)), axis=axes)
    one = call(x, g.integer(-6, 6), **g.some(axis=g.axis(x)))
    return g.pick(one, several) if axes else one


def taken(g, x):
    axis = g.axis(x)
    size = x.shape[axis % x.ndim] if x.ndim else 1
    return call(x, g.indices(size, (g.integer(0, 4),)), axis=axis)


def taken_along(g, x):
    axis = g.axis(x)
    size = x.shape[axis % x.ndim] if x.ndim else 1
    return call(x, g.indices(size, g.alike(x.shape, axis) if size else x.shape), axis=axis)


def searched(g):
    x = g.array(REAL, (g.integer(0, 6),))
    options = g.some(side=g.pick("left", "right", "top" if g.slips() else "left"))
    if g.flag():
        return call(x, g.array(x.dtype), sorter=np.argsort(x), **options)
    return call(np.sort(x), g.array(g.akin(x)), **options)


def chosen(g, x):
    other = g.pick(g.array(g.akin(x), g.narrower(x.shape)), g.scalar(x.dtype))
    return call(g.array(["bool"], g.narrower(x.shape)), *g.pick((x, other), (other, x)))


def differenced(g, x):
    axis = g.axis(x)
    ends = {name: g.array(x.dtype, g.alike(x.shape, axis)) for name in ("prepend", "append")}
    return call(x, axis=axis, **g.some(n=g.integer(1, 3), **ends))


def accumulated(g, x):
    axis = {} if (g.flag() if x.ndim == 1 else g.slips()) else {"axis": g.axis(x)}
    return call(x, **axis, **g.some(dtype=wider(g, x), include_initial=g.flag()))


def assigned(g, x):
    key = g.key(x)
    if isinstance(key, tuple):  # array-api-strict assigns through no None and no integer array
        key = tuple(item for item in g.basic_key(x) if item is not None)
    try:
        shape = g.narrower(x[key].shape)
    except (IndexError, OverflowError):
        shape = ()
    return call(x, key, g.pick(g.array(g.dtype([x.dtype]), shape), g.scalar(x.dtype)))


def norm(g):
    return g.pick("backward", "ortho", "forward", "unit" if g.slips() else "ortho")


def transform(dtypes):
    def rest(g, x):
        return call(x, **g.some(n=g.integer(1 - g.slips(), 6), axis=g.axis(x), norm=norm(g)))

    return lambda g: rest(g, signal(g, dtypes))


def signal(g, dtypes):
    """How a transform spreads an infinity is not specified, nor what an empty axis gives."""
    dtype = g.dtype(dtypes)
    return g.array(dtype, tuple(max(n, 1) for n in g.shape(least=1)), special=False)


def transform_on_axes(dtypes):
    def rest(g, x):
        axes = g.axes(x, g.integer(1, 3))
        options = {"axes": axes, **g.some(s=[g.integer(1, 5) for _ in axes], norm=norm(g))}
        is_plain = len({axis % max(x.ndim, 1) for axis in axes}) == len(axes)
        return call(x, **(options if is_plain and g.flag() else {}))

    return lambda g: rest(g, signal(g, dtypes))


def frequencies(g):
    return call(g.integer(1, 7), **g.some(d=g.pick(0.1, 2, -0.5), dtype=g.dtype(FLOAT)))


KINDS = ["bool", "signed integer", "unsigned integer", "integral", "real floating"]
KINDS += ["complex floating", "numeric"]


def kind(g):
    return g.pick(*KINDS, (g.pick(*KINDS), g.pick(*KINDS))) if not g.slips() else "text"


def each(names, draw):
    return dict.fromkeys(names.split(), draw)


alone = on()(lambda g, x: call(x))
scalar = lambda g: call(g.array(ANY, (2,) if g.slips() else ()))  # noqa: E731

FUNCTIONS = {
    "arange": counted,
    "asarray": on()(
        lambda g, x: call(
            g.pick(x, x.tolist()) if x.size and x.dtype.kind != "u" else x,
            **g.some(dtype=wider(g, x), copy=True),
        )
    ),
    **each(
        "empty ones zeros",
        lambda g: call(g.pick(g.shape(), g.integer(-g.slips(), 3)), **g.some(dtype=g.dtype())),
    ),
    **each(
        "empty_like ones_like zeros_like", on()(lambda g, x: call(x, **g.some(dtype=g.dtype())))
    ),
    "eye": lambda g: call(
        g.integer(0, 4), g.pick(None, 0, 3), **g.some(k=g.integer(-4, 4), dtype=g.dtype())
    ),
    "from_dlpack": alone,
    "full": filled,
    "full_like": on()(lambda g, x: call(x, g.scalar(x.dtype), **g.some(dtype=wider(g, x)))),
    "linspace": spaced,
    "meshgrid": lambda g: call(
        *(g.array(dtype, g.shape(1, 1) or (1,)) for dtype in [g.dtype(NUMERIC)] * g.integer(0, 3)),
        **g.some(indexing=g.pick("xy", "ij", "yx" if g.slips() else "ij")),
    ),
    **each("tril triu", on(least=2)(lambda g, x: call(x, **g.some(k=g.integer(-4, 4))))),
    # Data types. A float that an integer cannot hold has no specified cast.
    "astype": on()(
        lambda g, x: (
            call(x, g.dtype())
            if x.dtype.kind != "f"
            else call(x, np.dtype(g.pick(*INEXACT, "bool")))
        )
    ),
    "can_cast": on()(lambda g, x: call(g.pick(x, x.dtype), g.dtype())),
    "finfo": on(INEXACT)(lambda g, x: call(g.pick(x, x.dtype))),
    "iinfo": on(INTEGER)(lambda g, x: call(g.pick(x, x.dtype))),
    "isdtype": lambda g: call(g.dtype(), g.pick(kind(g), g.dtype())),
    "result_type": on()(lambda g, x: call(*[x, g.akin(x), g.scalar(g.akin(x))][: g.integer(0, 3)])),
    "take": on(least=1)(taken),
    "take_along_axis": on(least=1)(taken_along),
    "broadcast_arrays": on()(lambda g, x: call(g.array(ANY, g.narrower(x.shape)), x)),
    "broadcast_to": on()(lambda g, x: call(g.array(ANY, g.narrower(x.shape)), x.shape)),
    "concat": on(least=1)(joined),
    "expand_dims": on()(lambda g, x: call(x, axis=g.axis(x, added=1))),
    **each("flip", on()(lambda g, x: call(x, **g.some(axis=g.any_axes(x))))),
    "moveaxis": on(least=1)(
        lambda g, x: call(x, *g.pick((g.axis(x), g.axis(x)), (g.axes(x, 2), g.axes(x, 2))))
    ),
    "permute_dims": on()(lambda g, x: call(x, g.axes(x, x.ndim - g.slips()))),
    "repeat": on()(repeated),
    "reshape": on()(reshaped),
    "roll": on()(rolled),
    "squeeze": on(least=1)(
        lambda g, x: call(x, g.pick(g.axis(x), tuple(i for i, n in enumerate(x.shape) if n == 1)))
    ),
    "stack": on()(
        lambda g, x: call(
            [x, g.array(g.akin(x), g.alike(x.shape))], **g.some(axis=g.axis(x, added=1))
        )
    ),
    "tile": on()(lambda g, x: call(x, g.shape())),
    "unstack": on(least=1)(lambda g, x: call(x, **g.some(axis=g.axis(x)))),
    **each(
        "argmax argmin", on(REAL)(lambda g, x: call(x, **g.some(axis=g.axis(x), keepdims=g.flag())))
    ),
    "count_nonzero": reduction(ANY),
    "nonzero": on(least=1)(lambda g, x: call(x)),
    "searchsorted": searched,
    "where": on()(chosen),
    **each("unique_all unique_counts unique_inverse unique_values", alone),
    **each(
        "argsort sort",
        on(REAL, least=1)(lambda g, x: call(x, **g.some(axis=g.axis(x), descending=g.flag()))),
    ),
    "cumulative_sum": on(NUMERIC, least=1)(accumulated),
    "sum": reduction(NUMERIC, dtype=wider),
    # The standard leaves open what a complex infinity gives in a product or a quotient.
    "cumulative_prod": on(NUMERIC, least=1, special="f")(accumulated),
    "prod": reduction(NUMERIC, special="f", dtype=wider),
    "mean": reduction(INEXACT, special="f"),
    **each("max min", reduction(REAL)),
    **each("std var", reduction(FLOAT, correction=lambda g, x: g.pick(0, 1, 0.5))),
    **each("all any", reduction(ANY)),
    "diff": on(NUMERIC, least=1)(differenced),
    **each("fft.fft fft.ifft fft.irfft fft.hfft", transform(COMPLEX)),
    **each("fft.rfft fft.ihfft", transform(FLOAT)),
    **each("fft.fftn fft.ifftn fft.irfftn", transform_on_axes(COMPLEX)),
    "fft.rfftn": transform_on_axes(FLOAT),
    **each("fft.fftfreq fft.rfftfreq", frequencies),
    **each(
        "fft.fftshift fft.ifftshift",
        on(INEXACT, least=1)(lambda g, x: call(x, **g.some(axes=g.pick(g.axis(x), g.axes(x, 2))))),
    ),
}


def set_item(x, key, value):
    x[key] = value
    return x


def info(method):
    return lambda x, **options: getattr(x.__array_namespace__().__array_namespace_info__(), method)(
        **options
    )


MEMBERS = {
    "x[key]": (operator.getitem, on()(lambda g, x: call(x, g.key(x)))),
    "x[key] = value": (set_item, on()(assigned)),
    "T": (lambda x: x.T, lambda g: call(g.array(ANY, (g.integer(0, 3), g.integer(0, 3))))),
    "mT": (lambda x: x.mT, on(least=2)(lambda g, x: call(x))),
    "attributes": (lambda x: [x.dtype, x.ndim, x.size, tuple(x.shape)], alone),
    "iter": (list, lambda g: call(g.array(ANY, g.shape(1, 1)))),
    "to_device": (
        lambda x, **options: x.to_device(x.device, **options),
        on()(lambda g, x: call(x, stream=1 if g.slips() else None)),
    ),
    "__dlpack__": (lambda x: [np.from_dlpack(x), tuple(map(int, x.__dlpack_device__()))], alone),
    **{f.__name__: (f, scalar) for f in (bool, int, float, complex, operator.index)},
    "dtypes": (info("dtypes"), on()(lambda g, x: call(x, **g.some(kind=kind(g))))),
}
"""Those of the array object and of the inspection object, each as a function and a drawer."""
