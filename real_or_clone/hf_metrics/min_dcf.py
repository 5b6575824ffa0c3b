from real_or_clone.hf_metrics import base


class MinDcf(base.Countermeasure):
    key = "min_dcf"
