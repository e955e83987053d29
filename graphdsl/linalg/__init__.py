"""The array API standard's linear algebra."""

from graphdsl._util.exports import declare_exports

declare_exports(globals())
