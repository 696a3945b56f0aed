"""Rents, stops and destroys boxes. Each intent is in the ledger before the provider is asked."""
