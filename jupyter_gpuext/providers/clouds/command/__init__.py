"""A cloud that is driven through its own command-line tool."""
