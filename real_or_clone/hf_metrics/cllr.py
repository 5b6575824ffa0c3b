from real_or_clone.hf_metrics import base


class Cllr(base.Countermeasure):
    key = "cllr"
