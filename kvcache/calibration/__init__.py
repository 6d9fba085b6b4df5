"""What is learnt of one model's keys, values and queries, so that few bits lose little.

`learning` finds it, `calibration` keeps it, and `kvcache.tensors.calibrated` applies it.
"""
