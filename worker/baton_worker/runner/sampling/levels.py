"""The logits that stand for "forbidden".

A forbidden token gets a very low logit instead of minus infinity, so that every row still has a token to pick. The
levels set the priorities. No penalty can push a token below one that `min_tokens` or the model's rules ban. A token
that the grammar forbids is lower still, so a grammar that allows only a banned token wins over the ban.
"""

LOGIT_LIMIT = 1e30
BANNED = -1e34
UNGRAMMATICAL = -1e38
TEMPERATURES = (1e-30, 1e20)  # temperatures are clipped to this range, in which the levels stay distinct
