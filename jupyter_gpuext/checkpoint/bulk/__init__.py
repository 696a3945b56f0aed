"""Millions of strings and small objects, saved in pieces beside a pickle, whose memo would outweigh them."""
