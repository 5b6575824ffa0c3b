from real_or_clone.hf_metrics import base


class ActDcf(base.Countermeasure):
    key = "act_dcf"
