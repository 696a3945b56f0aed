"""What boxes cost, the limits on that, and the rules that end a bill."""
