from real_or_clone.hf_metrics import base


class TDcf(base.Countermeasure):
    key = "t_dcf"
