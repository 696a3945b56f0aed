"""Providers for machines that the user already has."""
