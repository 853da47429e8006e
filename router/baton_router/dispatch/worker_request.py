"""The part of a request that was sent to one worker: its context phase, its generation phase, or both."""

from baton_router.dispatch.answer import Answer
from baton_router.fleet.link import Link, PendingCommand
from baton_router.fleet.worker_state import Load
from baton_shared.sampling import Logprobs
from baton_shared.wire.messages import Phase, PromptScores, Reuse, TokenOutput, Waiting


class WorkerRequest(PendingCommand):
    def __init__(self, answer: Answer, link: Link, request_id: str, phase: Phase, load: Load) -> None:
        super().__init__(request_id, answer.changed, load)
        self.link = link
        # The choices for which this worker has sent no token yet. Only a hand-off waits for them.
        self.without_token: set[int] = set() if phase == "both" else set(answer.open_choices)
        self.waits_for_room = False  # The driver clears this when it has looked for another worker.
        self._answer = answer
        self._generates = phase != "context"
        self._prompt_scores: list[Logprobs] = []

    def on_notice(self, notice: Reuse | PromptScores | Waiting) -> None:
        match notice:
            case Reuse():
                self._answer.note_reuse(notice, self._prompt_scores or notice.prompt_scores, self.link)
            case PromptScores():
                self._prompt_scores += notice.scores
            case Waiting() if self._generates:
                self.waits_for_room = True
                self.changed.set()

    def on_output(self, output: TokenOutput) -> bool:
        if self.without_token:
            self.without_token.discard(output.choice)
            self.changed.set()
        return self._answer.note_output(output, self.link)
