"""The public gpuhunt price catalog."""
