"""The array API standard's Fourier transforms."""

from graphdsl._util.exports import declare_exports
from graphdsl.fft.frequencies import (
    fftfreq as fftfreq,
    fftshift as fftshift,
    ifftshift as ifftshift,
    rfftfreq as rfftfreq,
)
from graphdsl.fft.functions import (
    fft as fft,
    fftn as fftn,
    hfft as hfft,
    ifft as ifft,
    ifftn as ifftn,
    ihfft as ihfft,
    irfft as irfft,
    irfftn as irfftn,
    rfft as rfft,
    rfftn as rfftn,
)

declare_exports(globals())
