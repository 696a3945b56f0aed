"""Providers that ask a scheduler for a job or a pod."""
