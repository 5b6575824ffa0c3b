"""The layouts of ASVspoof's headerless protocol files: a pattern for a line, and the column names."""

_KEY = "(bonafide|spoof)"
_TRIAL_KEY = "(target|nontarget|spoof)"

ASVSPOOF5 = {
    rf"(\S+ ){{8}}{_KEY} \S+": ("spk filename gender codec codec_quality codec_seed attack_tag attack cm_label -"),
    # As given to the challenge's participants in 2024.
    rf"(\S+ ){{5}}{_KEY}": "spk filename gender codec attack cm_label",
}
ASVSPOOF5_TRIALS = {
    rf"\S+ \S+ [FM] \S+ {_TRIAL_KEY}": "spk filename gender attack asv_label",
    rf"\S+ \S+ {_TRIAL_KEY}": "spk filename asv_label",
}
ASVSPOOF5_ENROLMENT = {r"[DE]_\d+ \S+": "spk filenames"}

ASVSPOOF2019 = {rf"\S+ \S+ - \S+ {_KEY}": "spk filename - attack cm_label"}
ASVSPOOF2019_TRIALS = {rf"(\S+ ){{3}}{_TRIAL_KEY}": "spk filename attack asv_label"}

ASVSPOOF2021_LA = {rf"(\S+ ){{5}}{_KEY} \S+ \S+": "spk filename codec transmission attack cm_label trim subset"}
ASVSPOOF2021_DF = {
    rf"(\S+ ){{5}}{_KEY}( \S+){{7}}": ("spk filename codec subcorpus attack cm_label trim subset vocoder - - - -"),
    # The first release of the keys ends at the subset.
    rf"\S+ DF_(\S+ ){{4}}{_KEY} \S+ \S+": "spk filename codec subcorpus attack cm_label trim subset",
}
