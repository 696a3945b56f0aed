"""Find out what one side's folder holds."""
