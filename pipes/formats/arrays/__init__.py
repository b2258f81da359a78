"""Arrays of several axes in Zarr, HDF5, TIFF and NIfTI files.

A format only describes its arrays, as `ChunkedArray`s. All that reads them is shared.
"""

from .hdf5 import HDF5
from .nifti import NIFTI
from .tiff import TIFF
from .zarr import ZARR

__all__ = ["HDF5", "NIFTI", "TIFF", "ZARR"]
