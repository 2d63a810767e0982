"""All of torch's private and version-dependent API that fx_quant uses.

A new release of torch can break the project only through this package, and lint keeps it that way.
"""
