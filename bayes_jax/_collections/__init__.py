"""Takes xarray and Dask collections into the public calls, and gives results back in kind."""
