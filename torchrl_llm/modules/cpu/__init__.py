"""Makes a model fast on a CPU: each product by the quickest library, and the rest by kernels of our own.

Read `choice` (what is used, and how that is decided) and `matching` (how it gets into a model) first.
`linear`, `layers` and `attention` are the operations, `products` the libraries, and `library` builds
`native/`.
"""
