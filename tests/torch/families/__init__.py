"""Each family of decoders, with random options, against transformers.

A family is a row in the module of its group; family.py says what a row holds.

    pytest tests/torch/families -k mixtral

MEMPLAN_FAMILY_SEEDS     models for each row; by default 4
MEMPLAN_FAMILY_LAYOUTS   layouts for each model, besides one rank; by default 3
MEMPLAN_FAMILY_CACHE     keeps the references; by default ~/.cache/memplan/families
"""
