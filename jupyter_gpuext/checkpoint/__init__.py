"""Variables as content-addressed chunks.

Stored pickles name functions of the modules in this folder, `save` and `load` aside, so none may be renamed or moved.
"""
