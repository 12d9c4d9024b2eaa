"""All that a run reads and checks before it loads any weights, so that a mistake costs seconds."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from rlhf_trainer.config import Config
from rlhf_trainer.config.messages import did_you_mean
from rlhf_trainer.config.schema import ModelConfig
from rlhf_trainer.data.batches import Batches
from rlhf_trainer.data.examples import load_examples, load_ptx
from rlhf_trainer.data.held_out import HeldOut
from rlhf_trainer.data.prepared import Prepared
from rlhf_trainer.data.prompts import load_prompts
from rlhf_trainer.data.stops import stop_token_ids, turn_end_ids
from rlhf_trainer.data.tokenizer import Tokenizer
from rlhf_trainer.errors import UsageError
from rlhf_trainer.models.files import base_of
from rlhf_trainer.models.spec import ModelSpec, ModelSpecs
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.rewards import LabelCheck, Rewards
from rlhf_trainer.rewards.sources import ENVIRONMENT
from rlhf_trainer.rollout.episodes import Episodes
from rlhf_trainer.run import eval_notes
from rlhf_trainer.run.specs import check_parallel, read_run_spec, read_specs, read_tokenizer
from rlhf_trainer.steps.base import Datasets
from rlhf_trainer.steps.eval_metrics import possible_names
from rlhf_trainer.steps.hooks import Hooks
from rlhf_trainer.tracking.eval_names import POOLED
from rlhf_trainer.types import derive_seed


def _for_evaluation(specs: ModelSpecs, name: str, config: Config) -> ModelSpecs:
    """The model `name`, frozen, in the actor's place."""
    actor = read_run_spec(name, "--model", config, specs.actor.head)
    check_parallel(actor, config.parallel)
    reference = specs.reference or (
        replace(specs.actor, lora=None, shares_critic=False) if config.needs_reference else None
    )
    return ModelSpecs(replace(actor, trained=False), None, reference, None)


class Inputs:
    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        rewards: Sequence[Callable[..., Any]] = (),
        dataset: Any = None,
        *,
        evaluated: str | None = None,
    ) -> None:
        self._config = config
        model, data = config.model, config.data
        self.tokenizer = read_tokenizer(model)
        self.specs = read_specs(config)
        actor = self.specs.actor
        if evaluated is not None:
            self.specs = _for_evaluation(self.specs, evaluated, config)
        for spec in self.specs.all():
            _check_vocabulary(spec, actor, self.tokenizer, model)
        self.hooks = Hooks() if evaluated else Hooks.load(config)
        self.stop_ids = stop_token_ids(base_of(model.name), self.tokenizer)
        self.episodes = None
        if not config.offline:
            template_kwargs = data.chat_template_kwargs
            self.episodes = Episodes(
                config.rollout, config.reward, mesh, self.tokenizer, self.stop_ids, template_kwargs
            )

        self.notes: list[str] = list(self.episodes.notes) if self.episodes else []
        self.eval = self._load("data.eval", data.eval) if data.eval else None
        self.train = (evaluated and self.eval) or self._load("data.train", data.train if dataset is None else dataset)
        if self.eval and not evaluated:
            shared, first = self.eval.shared_prompts(self.train)
            if shared and not config.rollout.environment:  # its rows may differ only in what reset makes of them
                self.notes.append(
                    f"Warning: data.train also has the prompts of {shared:,} of the {len(self.eval):,} rows of "
                    f"data.eval (first: {first}). They are not held out, so remove them from one of the two."
                )
        self.ptx = self._load("data.ptx", data.ptx) if config.loss.ptx_coef > 0 and not evaluated else None
        size = data.batch_size if config.offline else config.rollout.prompts_per_step
        self.datasets = Datasets(
            self.tokenizer,
            Batches(self.train, size, config.seed, data.shuffle, config.epochs),
            HeldOut(self.eval, data.eval or (), size, config.eval.max_prompts) if self.eval else None,
            Batches(self.ptx, size, derive_seed(config.seed, "ptx"), data.shuffle) if self.ptx else None,
        )
        self.notes += eval_notes.on_sets(config, self.datasets.eval) if self.datasets.eval else ()
        # Resampling uses up epochs in fewer steps than this.
        self.planned_steps = config.steps or (config.epochs or 1) * self.datasets.train.per_epoch

        self.rewards = (
            None
            if config.offline
            else Rewards(
                config.reward,
                config.rollout,
                data,
                mesh,
                self.tokenizer,
                rewards,
                max_steps=self.planned_steps,
                trust_remote_code=model.trust_remote_code,
            )
        )
        self.notes += self.rewards.notes if self.rewards else []
        try:
            for rows in (self.train, self.eval):
                if self.rewards and self.episodes and rows:
                    self.episodes.check_columns(rows.columns)
            if self.rewards:
                self.rewards.check_rows([rows for rows in (self.train, self.eval) if rows], complete=not evaluated)
            self._check_pass_sources()
            if self.eval and not evaluated:
                self._check_best_metric()
        except UsageError:
            self.close()
            raise
        if self.eval and self.rewards and self.has_pass_rates:
            self.notes += eval_notes.on_pass_rates(config, {n: self.rewards.settings[n] for n in self.source_names})
        if config.reference.sync_every == 1 and not config.offline:
            self.notes.append(
                "Warning: with reference.sync_every=1 each step begins at a KL of 0. So kl.reward_coef has no effect, "
                "and kl.loss_coef has one only after a step's first update."
            )
        budget = max(config.rollout.max_new_tokens, config.eval_rollout.max_new_tokens)
        if (config.rollout.max_turn_tokens or 0) >= budget:
            self.notes.append(
                "Warning: rollout.max_turn_tokens has no effect, since max_new_tokens limits a whole episode to "
                f"{budget} tokens."
            )

    def close(self) -> None:
        if self.rewards:
            self.rewards.close()

    @property
    def source_names(self) -> list[str]:
        names = self.rewards.settings if self.rewards else ()
        return [name for name in names if name != ENVIRONMENT or self._config.rollout.environment]

    @property
    def has_pass_rates(self) -> bool:
        """A model's score has no pass mark, unless the user says so."""
        config = self._config
        return bool(config.eval.pass_sources or config.rollout.environment or (self.rewards and self.rewards.called))

    def eval_metric_names(self) -> list[str]:
        """All that an evaluation may give."""
        assert self.datasets.eval is not None
        config, sampling = self._config, self._config.eval_rollout
        if config.offline:
            names = ["loss"] if config.algorithm == "sft" else ["loss", "accuracy", "margin"]
        else:
            passing = config.eval.pass_sources if self.has_pass_rates else None
            has_kl = config.needs_reference and sampling.temperature > 0
            names = possible_names(self.source_names, sampling.samples_per_prompt, passing, has_kl)
        scopes = [POOLED, *(f"{POOLED}/{title}" for title, rows in self.datasets.eval.sets.items() if rows)]
        return [f"{scope}/{name}" for scope in scopes for name in names]

    def _check_best_metric(self) -> None:
        if (best := self._config.checkpoint.best) and best.metric not in (known := self.eval_metric_names()):
            raise UsageError(
                f"checkpoint.best.metric: the evaluation has no metric {best.metric}."
                f"{did_you_mean(best.metric, known)} It has: {', '.join(known)}."
            )

    def _check_pass_sources(self) -> None:
        for name in self._config.eval.pass_sources:
            if name not in (known := self.source_names):
                raise UsageError(
                    f"eval.pass_source: there is no reward source {name!r}.{did_you_mean(name, known)} "
                    f"The sources are: {', '.join(known) or 'none'}."
                )

    def ends_to_learn(self) -> frozenset[int]:
        """The stop tokens that the policy is to write, to judge by the first rows."""
        ends = self.stop_ids | turn_end_ids(self.tokenizer, self.stop_ids, self._config.data.chat_template_kwargs)
        rows = [self.train[index] for index in range(min(len(self.train), 64))]
        if self.episodes:  # a chat's prompt shows how its turns end
            return ends.intersection(token for row in rows if not isinstance(row.content, str) for token in row.ids)
        return ends.intersection(token for row in rows for sample in row for token in sample.response_ids)

    def _load(self, key: str, sources: Any) -> Prepared[Any]:
        config = self._config
        rows: Prepared[Any]
        added, remedy = 0, "data.max_tokens"
        if key == "data.ptx":
            rows = load_ptx(sources, config.data, self.tokenizer)
        elif self.episodes:
            labels = LabelCheck.of(config.reward, config.data.label_column)
            rows = load_prompts(sources, config.data, self.tokenizer, tools=self.episodes.offered_tools, check=labels)
            own = config.eval.max_new_tokens if key == "data.eval" else None
            added = own or config.rollout.max_new_tokens
            remedy = f"data.max_prompt_tokens or {'eval' if own else 'rollout'}.max_new_tokens"
        else:
            rows = load_examples(sources, config.data, self.tokenizer, pairs=config.algorithm != "sft")
        if len(self.tokenizer) > self.specs.actor.text_config.vocab_size:
            token = rows.largest_token()
            self.specs.actor.check_token(token, f"{key}, with {self.tokenizer.decode([token])!r},")
        longest = int(rows.lengths.max())
        for spec in self.specs.all():
            context = spec.context if spec.long_rope else spec.short_context or spec.context
            if context and longest + added > context:
                needed = f"{longest} tokens" + (f" and {added} new ones" if added else "")
                raise UsageError(
                    f"{spec.name} has a context of {context} tokens, "
                    f"but the longest row of {key} needs {needed}. Lower {remedy}."
                )
        self.notes += [f"{key}: {note}" for note in rows.notes]
        return rows


def _check_vocabulary(spec: ModelSpec, actor: ModelSpec, tokenizer: Tokenizer, model: ModelConfig) -> None:
    """Every model reads the actor's token ids. It may know more tokens, such as a reward model's pad token."""
    if spec.name == actor.name:
        return
    theirs = read_tokenizer(model, spec.name).get_vocab()
    differing = sum(theirs.get(token) != id for token, id in tokenizer.get_vocab().items())
    sizes = spec.text_config.vocab_size, actor.text_config.vocab_size
    if differing or sizes[0] < sizes[1]:
        how = f"{differing} tokens differ" if differing else f"{sizes[0]} ids against {sizes[1]}"
        raise UsageError(
            f"{spec.name} has another vocabulary than {actor.name} ({how}). Use a model with the same tokenizer."
        )
