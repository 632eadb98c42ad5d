"""A backend whose rollouts follow a script, for testing what is built on top of one."""

import random

from latentgrm.data.prompt.encoder import PromptEncoder
from latentgrm.judging.judge import LatentJudge
from latentgrm.judging.plan import Rollout, run_in_rounds
from latentgrm.judging.sources.local import LocalSource
from latentgrm.latent import Trajectory
from latentgrm.protocol import JudgeOptions
from tests.tiny import task_settings, task_tokenizer


def erratic(shown, request, steps):
    """Log-odds that follow from the prompt and the noise alone, with a bias towards the first response."""
    return random.Random(repr((request.prompt, request.noise_key, steps))).gauss(0.5, 2)


def larger_number(shown, request, steps):
    return float(shown[0].split()[0]) - float(shown[1].split()[0])


class ScriptedBackend:
    """`script(responses as shown, request, steps)` gives log-odds or logits. Rollouts last `length` steps."""

    def __init__(self, script, length):
        self.script, self.length = script, length
        self.requests, self.batches = [], []

    def check(self, plan):
        pass

    def run(self, plans):
        self.batches.append(len(plans))
        self._plans = plans
        return run_in_rounds(plans, self._roll)

    def _roll(self, requests):
        self.requests += requests
        return [self._rollout(request) for request in requests]

    def _rollout(self, request):
        assert any(
            len(request.prompt) <= plan.prompt_tokens and request.max_steps <= plan.max_steps
            for plan in self._plans
        )
        steps = min(max(self.length, request.min_steps), request.max_steps)
        text = task_tokenizer().decode(request.prompt[:-1])
        shown = text.split("\nResponse A:\n")[1].split("\nResponse B:\n")
        trajectory = Trajectory.from_lists([[7, 8]] * steps, [[0.75, 0.25]] * steps, 2)
        said = self.script(shown, request, steps)
        return Rollout(trajectory, said if isinstance(said, tuple) else (said, 0.0), steps >= self.length)


def scripted_judge(script=erratic, length=6, options=None, **settings):
    encoder = PromptEncoder(task_tokenizer(), task_settings(**settings))
    return LatentJudge(LocalSource(encoder, ScriptedBackend(script, length)), options or JudgeOptions())
