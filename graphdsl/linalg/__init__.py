"""The array API standard's linear algebra, on the last two axes. docs/linalg.md describes it."""

from graphdsl._util.exports import declare_exports
from graphdsl.array.contraction import tensordot as tensordot, vecdot as vecdot
from graphdsl.array.matrix_products import matmul as matmul
from graphdsl.array.reshapes import matrix_transpose as matrix_transpose
from graphdsl.linalg.cholesky_factors import cholesky as cholesky, cholesky_solve as cholesky_solve
from graphdsl.linalg.determinants import det as det, slogdet as slogdet
from graphdsl.linalg.diagonals import diagonal as diagonal, trace as trace
from graphdsl.linalg.eigenvalues import eigh as eigh, eigvalsh as eigvalsh
from graphdsl.linalg.norms import matrix_norm as matrix_norm, vector_norm as vector_norm
from graphdsl.linalg.products import cross as cross, outer as outer
from graphdsl.linalg.qr_factors import qr as qr
from graphdsl.linalg.ranks import matrix_rank as matrix_rank, pinv as pinv
from graphdsl.linalg.singular_values import svd as svd, svdvals as svdvals
from graphdsl.linalg.systems import inv as inv, matrix_power as matrix_power, solve as solve
from graphdsl.linalg.triangular import solve_triangular as solve_triangular

declare_exports(globals())
