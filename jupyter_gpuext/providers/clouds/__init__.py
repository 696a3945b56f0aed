"""Providers that rent machines for money, one module or folder for each."""
