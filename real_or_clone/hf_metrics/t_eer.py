from real_or_clone.hf_metrics import base


class TEer(base.Tandem):
    key = "t_eer"
