from real_or_clone.hf_metrics import base


class ADcf(base.SingleScore):
    key = "a_dcf"
