from real_or_clone.hf_metrics import base


class Eer(base.Countermeasure):
    key = "eer"
