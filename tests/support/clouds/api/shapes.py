"""Checks of request bodies that work without the vendors' documents."""

import re

import asyncssh

NUMBER = (int, float)


class Shape:
    """An object. A rule is a type, a set of values, a range, a pattern, a Shape, or a list that holds one rule."""

    def __init__(self, required=None, optional=None, closed=False):
        self.required, self.closed = required or {}, closed
        self.rules = {**self.required, **(optional or {})}


def text(longest, shortest=0):
    return re.compile(f".{{{shortest},{longest}}}", re.DOTALL)


def problems(value, rule, where="body"):
    if isinstance(rule, Shape) and isinstance(value, dict):
        found = [f"{where}.{name} is required" for name in rule.required if name not in value]
        for name, item in value.items():
            if name in rule.rules:
                found += problems(item, rule.rules[name], f"{where}.{name}")
            elif rule.closed:
                found.append(f"{where}.{name} is not allowed")
        return found
    if isinstance(rule, list) and isinstance(value, list):
        return [problem for item in value for problem in problems(item, rule[0], f"{where}[]")]
    return [] if _fits(value, rule) else [f"{where} is not valid"]


def _fits(value, rule):
    if isinstance(rule, Shape | list):
        return False
    if isinstance(rule, re.Pattern):
        return isinstance(value, str) and bool(rule.fullmatch(value))
    if isinstance(rule, range):
        return type(value) is int and value in rule
    if isinstance(rule, set):
        return isinstance(value, str | int) and value in rule
    return type(value) in (rule if isinstance(rule, tuple) else (rule,))


def is_public_key(value):
    try:
        return bool(asyncssh.import_public_key(value))
    except asyncssh.KeyImportError:
        return False
