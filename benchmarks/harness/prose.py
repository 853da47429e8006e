"""Seeded English text of a given length in tokens.

It reads as sentences, so that tokenizers and models meet ordinary words, and it seldom repeats a phrase, so that
neither a cache nor speculation gains from it.
"""

import random
import re

from tokenizers import Tokenizer

_WORDS = {
    "person": """baker, surveyor, nurse, captain, librarian, engineer, farmer, teacher, auditor, gardener, pilot, clerk,
        carpenter, chemist, driver, editor, mayor, student, inspector, painter, merchant, doctor, neighbour, judge,
        mechanic, historian, cook, sailor, architect, reporter, weaver, ranger, treasurer, musician, porter, tailor""",
    "thing": """ledger, bridge, engine, letter, harvest, map, contract, lantern, schedule, pump, report, fence, parcel,
        recipe, telescope, budget, ladder, wagon, manuscript, furnace, compass, invoice, roof, sample, cable, drawing,
        clock, barrel, signal, catalogue, window, battery, journal, gate, filter, blanket, survey, kettle, notice, boat,
        program, receipt, staircase, bicycle, painting, valve, timetable, radio, cabinet, photograph, tunnel, model""",
    "place": """harbour, valley, workshop, station, library, orchard, market, hospital, mill, island, school, quarry,
        museum, kitchen, village, laboratory, warehouse, theatre, coast, office, forest, courtyard, farm, canal""",
    "kind": """narrow, heavy, quiet, damaged, modern, careful, forgotten, bright, costly, wooden, distant, simple, busy,
        northern, dusty, reliable, strange, small, famous, temporary, second, plain, crowded, useful, cold, private,
        delicate, broad, familiar, spare, final, green, rough, patient, local, curious, tall, missing, steady, new""",
    "did": """repaired, measured, described, borrowed, inspected, moved, sold, copied, questioned, cleaned, replaced,
        ordered, found, praised, tested, covered, delivered, studied, opened, weighed, rejected, photographed, hid,
        returned, improved, mentioned, carried, approved, lost, rebuilt, checked, shared, marked, collected, ignored""",
    "do": """repair, measure, describe, borrow, inspect, move, sell, copy, clean, replace, order, find, test, protect,
        deliver, study, open, weigh, return, improve, carry, approve, rebuild, check, share, label, keep, explain""",
    "said": "said, believed, wrote, noticed, argued, admitted, heard, feared, reported, insisted, learned, suspected",
    "how": "slowly, quickly, carefully, finally, quietly, gladly, rarely, often, secretly, nearly, soon, already",
    "when": """on Monday, last winter, before dawn, after the storm, in March, that evening, during the festival,
        at noon, two years ago, by Friday, after lunch, in the spring, overnight, a week later, in October, once""",
    "near": "near, behind, beside, inside, outside, beyond, above, below, opposite, around",
    "link": "because, although, while, after, before, so, but, and, since, until, whereas",
    "count": "two, three, four, five, six, seven, nine, twelve, fifteen, twenty, forty, sixty, 18, 75, 120, 340",
}
_CHOICES = {slot: re.split(r",\s+", words) for slot, words in _WORDS.items()}
_SENTENCES = (
    "<when>, the <kind> <person> <did> a <kind> <thing> <near> the <place>.",
    "the <person> <how> <did> the <thing>, <link> the <person> had <did> its <kind> <thing> <when>.",
    "our <person> <said> that someone would <do> the <kind> <thing> and <do> every <thing>.",
    "why did the <person> <do> that <thing> <near> the <kind> <place>?",
    "it took <count> days to <do> the <thing>, <link> no <person> <did> it.",
    "a <kind> <thing> from the <place> was <how> <did> by one <person> <when>.",
    "if you <do> this <thing>, ask a <person> to <do> the <kind> one too.",
    "<near> their <place>, a <person> and her <person> <did> <count> <thing>s.",
    "nobody <said> that the <thing> was <kind>, <link> each <person> <did> another.",
    "please <do> my <thing> before the <kind> <place> closes.",
    "his <thing> seemed <kind> <when>, <link> the <place> <person> <how> <did> it.",
)


class Prose:
    def __init__(self, tokenizer: Tokenizer, seed: str) -> None:
        self._tokenizer = tokenizer
        self._random = random.Random(seed)

    def write(self, num_tokens: int) -> str:
        if not num_tokens:
            return ""
        # Every sentence has at least eight words, and a word is at least one token.
        text = " ".join(self._sentence() for _ in range(num_tokens // 8 + 1))
        _, end = self._tokenizer.encode(text, add_special_tokens=False).offsets[num_tokens - 1]
        return text[:end]

    def _sentence(self) -> str:
        pattern = self._random.choice(_SENTENCES)
        sentence = re.sub(r"<(\w+)>", lambda slot: self._random.choice(_CHOICES[slot[1]]), pattern)
        return sentence[0].upper() + sentence[1:]
