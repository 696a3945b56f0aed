"""The rounds of the sync, which the laptop runs: scan both sides, plan, and send the changes."""
