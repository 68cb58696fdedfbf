"""Decoders, which give the next-token logits of rows that join and leave a running batch.

The probe in `capabilities` picks the first of these that is exact for a model:

- `PagedDecoder` keeps each distinct prefix's keys and values once, in pages that outlast a row.
- `RecurrentDecoder` does the same for a hybrid, and keeps the states of its recurrent layers too.
- `CacheDecoder` uses the model's own cache, with a copy of the context for each row.
- `RecomputingDecoder` uses no cache.
"""
