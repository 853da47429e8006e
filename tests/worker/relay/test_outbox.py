from baton_shared.sampling import Logprobs
from baton_shared.wire.messages import PromptScores, Reuse, TokenOutput
from baton_worker.relay.outbox import SCORES_PER_FRAME, Outbox


def test_prompt_scores_hold_up_only_their_own_request():
    outbox = Outbox(splits_scores=True)
    scores = [Logprobs(-float(position), []) for position in range(2 * SCORES_PER_FRAME + 1)]
    outbox.notify(Reuse("scored", 0, prompt_scores=scores))
    outbox.output(TokenOutput("scored", 0, 7))
    frames = []
    while outbox.has_news.is_set():
        outbox.output(TokenOutput("other", 0, 8))
        frames.append(outbox.take())
    assert [[output.request_id for output in outputs] for _, outputs in frames] == [
        ["other"],
        ["other"],
        ["scored", "other"],
    ]
    *pieces, reuse = (notice for notices, _ in frames for notice in notices)
    assert all(isinstance(piece, PromptScores) for piece in pieces)
    assert ([score for piece in pieces for score in piece.scores], reuse) == (scores, Reuse("scored", 0))
