"""How the learner's weights reach the workers of an async collector.

They travel in buckets (modules/buckets.py), and a worker is sent only a `parcel.Parcel`, through which it
reads the buckets that it wants. A version is either stored once for all workers, in `shared` memory or in
Ray's object store, or sent to each on request through a `collective` library such as NCCL.
"""
