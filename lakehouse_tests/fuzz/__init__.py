"""A seeded mutation fuzzer for the readers and parsers. It needs no JVM.

A target is a function that draws one input from a `random.Random`, reads it, and raises if a promise is broken.
It returns something false if the input was refused, since a reader that refuses everything breaks no other promise.
"""
