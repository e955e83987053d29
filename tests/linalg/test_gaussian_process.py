"""The example's Gaussian process against scikit-learn's."""

import runpy

import numpy as np
import pytest

pytestmark = pytest.mark.oracle


def test_the_fit_and_its_predictions_are_scikit_learns(request):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    example = runpy.run_path(str(request.config.rootpath / "examples" / "gaussian_process.py"))
    (x, y), queries = example["observations"](), np.linspace(-5, 5, 9)[:, None]
    ours = example["fit"](x, y, queries)
    ends = 0.01, 10
    kernel = kernels.ConstantKernel(1, ends) * kernels.RBF(1, ends) + kernels.WhiteKernel(1, ends)
    theirs = GaussianProcessRegressor(kernel, alpha=0, n_restarts_optimizer=8, random_state=0).fit(
        x, y
    )

    settings = np.log([ours.amplitude**2, ours.length, ours.noise**2])
    np.testing.assert_allclose(ours.log_likelihood, theirs.log_marginal_likelihood(settings), 1e-10)
    np.testing.assert_allclose(ours.log_likelihood, theirs.log_marginal_likelihood_value_, 1e-7)
    mean, deviation = theirs.predict(queries, return_std=True)
    np.testing.assert_allclose(ours.mean, mean, atol=1e-4)
    np.testing.assert_allclose(np.hypot(ours.deviation, ours.noise), deviation, atol=1e-4)
