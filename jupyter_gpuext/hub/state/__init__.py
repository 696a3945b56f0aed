"""What the hub stores and tells: the ledger, the settings, events and logs."""
