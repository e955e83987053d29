"""The array API standard's Fourier transforms."""

from graphdsl._util.exports import declare_exports

declare_exports(globals())
