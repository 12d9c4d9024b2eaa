"""One sample in the making: what each turn and each answer adds to it, and when it ends."""

from dataclasses import dataclass, field, replace

from rlhf_trainer.config.schema import RolloutConfig
from rlhf_trainer.data.chat import shared_length
from rlhf_trainer.data.messages import Content, ToolSchemas
from rlhf_trainer.data.offered_tools import OfferedTools
from rlhf_trainer.data.rows import Notes, Row
from rlhf_trainer.errors import RunError, UsageError
from rlhf_trainer.rewards.decoding import Decoder
from rlhf_trainer.rollout.call_formats import Turn
from rlhf_trainer.rollout.call_parser import CallParser
from rlhf_trainer.rollout.environments import Reply
from rlhf_trainer.rollout.openings import with_prompt_length
from rlhf_trainer.rollout.transcript import Transcript
from rlhf_trainer.types import Completion, FinishReason, Message, Request, Trajectory


@dataclass(frozen=True)
class Rules:
    """What all episodes of a run have in common."""

    rollout: RolloutConfig
    transcript: Transcript
    decoder: Decoder
    turn_ends: frozenset[int]
    tools: OfferedTools
    calls: CallParser | None
    stop_on_error: bool

    @property
    def many_turns(self) -> bool:
        return bool(self.rollout.tools or self.rollout.environment)


@dataclass
class Episode:
    rules: Rules
    id: int  # its place among the samples of all ranks
    seed: int
    sample: Trajectory
    max_new_tokens: int  # less the opening
    opening: int = 0  # tokens at the end of the prompt that came of reset
    messages: list[Message] = field(default_factory=list)
    turns: int = 0
    last_turn: int = 0  # where it starts in the response
    over: bool = False  # no further turn is drawn, whatever the environment says

    def next_request(self) -> Request:
        # One seed serves every turn, since the generator's noise also depends on the position.
        rules, prompt, so_far = self.rules, self.sample.prompt, self.sample.response_ids
        room = self.max_new_tokens - len(so_far)
        room = min(room, rules.rollout.max_turn_tokens or room)
        ends = frozenset() if isinstance(prompt.content, str) else rules.turn_ends
        return Request(self.id, prompt.ids + so_far, room, self.seed, ends, rules.many_turns)

    def to_answer(self) -> tuple[Message | None, Turn | None]:
        """The last turn, if there is one: for the environment, and for the tools if its calls are still to run."""
        if not self.turns:
            return None, None
        if self.rules.calls is None or self.over:
            return self.messages[-1], None
        ids, start = self.sample.response_ids, self.last_turn
        return self.messages[-1], self.rules.calls.turn(self.sample.prompt.ids + ids[:start], ids[start:])

    def add_turn(self, completion: Completion) -> None:
        sample = self.sample
        self.turns += 1
        self.last_turn = len(sample.response_ids)
        text = self.rules.transcript.text(sample.prompt.content, completion.ids)
        self.messages.append({"role": "assistant", "content": text})
        sample.response_ids += completion.ids
        sample.action_mask += [True] * len(completion.ids)
        sample.sampler_logprobs += completion.logprobs
        sample.versions += completion.versions
        sample.finish_reason = completion.finish_reason
        if completion.routes is not None:
            if sample.routes is not None:  # earlier tokens keep the experts under which their turn was drawn
                completion.routes[: len(sample.routes)] = sample.routes
            sample.routes = completion.routes

    def add_reply(self, reply: Reply) -> bool:
        """Whether the episode goes on. If not, the observation is left out, so that it ends on an action."""
        sample, transcript = self.sample, self.rules.transcript
        if reply.opening is not None:
            return self._add_opening(reply.opening)
        if reply.error is not None:
            return self._fail(reply.error)
        if not self.turns:
            return True
        if reply.reward is not None:
            sample.environment_reward = (sample.environment_reward or 0.0) + reply.reward
        if reply.done or self.over or sample.finish_reason == "length":
            return False
        if self.turns == self.rules.rollout.max_turns:
            return self._cut_off("max_turns")
        if isinstance(sample.prompt.content, str):
            ids = transcript.plain_observation(reply.messages)
        else:
            chat = sample.prompt.content + self.messages
            ids = transcript.chat_observation(chat, sample.response_ids[-1], reply.messages, self._shown_tools())
        if len(sample.response_ids) + len(ids) >= self.max_new_tokens:
            return self._cut_off("length")
        self.messages += reply.messages
        sample.response_ids += ids
        sample.action_mask += [False] * len(ids)
        return True

    def finished(self) -> Trajectory:
        sample = self.sample
        if self.turns == 1:
            text = self.messages[0]["content"]
        else:
            text = self.rules.transcript.text(sample.prompt.content, sample.response_ids, self.last_turn)
            text = self.rules.decoder.trim(text, sample, skip_special=True)
        messages = None if isinstance(sample.prompt.content, str) else self.messages
        sample = replace(sample, text=text, messages=messages)
        return with_prompt_length(sample, len(sample.prompt_ids) - self.opening)

    def _add_opening(self, opening: Content) -> bool:
        """The episode starts anew. The opening counts against its limit, which keeps it within the model's context."""
        bare = self.sample.prompt
        try:
            prompt = self.rules.transcript.opened(bare, opening, self._shown_tools())
        except UsageError as error:
            raise UsageError(f"{bare.origin}, with the opening from reset: {error}") from error
        added = len(prompt.ids) - shared_length(bare.ids, prompt.ids)
        if added >= self.max_new_tokens:
            limit = f"max_new_tokens ({self.max_new_tokens:,}) must cover with the rest of the episode"
            return self._fail(f"the opening from reset has {added:,} tokens, which {limit}")
        prompt = prompt if added else bare  # the template may trim it away
        self.sample = Trajectory(self.sample.group, prompt.ids, [], [], prompt)
        self.messages, self.turns, self.opening = [], 0, added
        self.max_new_tokens -= added
        return True

    def _shown_tools(self) -> ToolSchemas:
        """Some templates write them anew before each message of the user."""
        prompt = self.sample.prompt
        return self.rules.tools.shown(Row(prompt.columns, prompt.origin, from_arrow=True).as_written(), Notes())

    def _cut_off(self, reason: FinishReason) -> bool:
        self.sample.finish_reason = reason
        return False

    def _fail(self, error: str) -> bool:
        """Whether a turn is still to be drawn: even an unscored sample has one."""
        sample = self.sample
        sample.environment_reward = None
        sample.environment_error = f"The environment failed on {sample.prompt.origin}: {error}."
        if self.rules.stop_on_error:
            raise RunError(
                f"{sample.environment_error} Fix it, or set reward.on_error=skip to leave such samples unscored."
            )
        return not self.turns
