"""The dask graph and the result store."""
