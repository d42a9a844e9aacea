"""Code that several recsys packages need, written once.

Each package links this folder in as `_common`, and its wheel and sdist hold a copy. So one process
may run several copies, of different versions: import relatively here, keep no global state, and
recognise another package's objects by their attributes, never by their class.
"""
