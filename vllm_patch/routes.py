"""The routes that the plugin adds to vLLM's server, all under `/v1`."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastapi import FastAPI, Request, Response
from vllm.entrypoints.serve.utils.api_utils import load_aware_call, with_cancellation
from vllm.exceptions import VLLMValidationError

from latentgrm.data.formats.conversation import response_text
from latentgrm.data.formats.implicit import mark_missing_prompts
from latentgrm.data.prompt.encoder import OverlongError
from latentgrm.data.records import parse_pair, rubric_text
from latentgrm.description import ONE_RESPONSE
from latentgrm.errors import InputError, attempt, caught, for_sound_items
from latentgrm.judging.plan import Plan
from latentgrm.judging.ranking import Ranking, Tournament, aplay, plan_ranking
from latentgrm.protocol import JudgeInfo, JudgeOptions, Pair, Verdict
from vllm_patch import INTERPRETER_DEVICE_VARIABLE, INTERPRETER_VARIABLE, is_judge, reward_routes
from vllm_patch.explaining import ExplainingService
from vllm_patch.routing import json_response, new_router, service_of
from vllm_patch.schemas import (
    MAX_PAIRS,
    MAX_TRAJECTORY_VOTES,
    GradeRequest,
    GradeResponse,
    JudgeRequest,
    JudgeResponse,
    RankRequest,
    RankResponse,
    Record,
    RowsRequest,
    fields_of,
    options_of,
)
from vllm_patch.service import JudgeService


class JudgeRoutes:
    """The `vllm.endpoint_plugins` entry point."""

    name = "latentgrm"
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        app.include_router(router)
        app.include_router(reward_routes.router)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        serves_judge = engine_client is not None and is_judge(engine_client.model_config)
        state.judge_service = JudgeService(engine_client) if serves_judge else None
        state.explaining_service = None
        if serves_judge and (interpreter := os.environ.get(INTERPRETER_VARIABLE)):
            device = os.environ.get(INTERPRETER_DEVICE_VARIABLE, "cpu")
            state.explaining_service = ExplainingService(state.judge_service, interpreter, device)


router = new_router()


@router.get("/judge/info")
async def info(raw_request: Request) -> JudgeInfo:
    """Which judge this server runs, and what it reads."""
    return service_of(raw_request).info


@router.post("/judge", response_model=JudgeResponse)
@with_cancellation
@load_aware_call
async def judge(body: JudgeRequest, raw_request: Request) -> Response:
    """A verdict for each pair, in order. If one pair is unfit, none is judged, unless `partial` is set."""
    return await json_response({"verdicts": await _answer_rows(raw_request, body, body.pairs)})


@router.post("/grade", response_model=GradeResponse)
@with_cancellation
@load_aware_call
async def grade(body: GradeRequest, raw_request: Request) -> Response:
    """A grade for each response, in order. If one row is unfit, none is graded, unless `partial` is set."""
    return await json_response({"grades": await _answer_rows(raw_request, body, body.rows)})


async def _answer_rows(
    request: Request, body: RowsRequest, records: Sequence[Record]
) -> list[dict[str, Any]]:
    service, options, grades = service_of(request), options_of(body), isinstance(body, GradeRequest)
    explaining = _explaining_of(request) if body.explain else None
    planned_with = replace(options, trajectories=True) if explaining else options
    if grades:
        service.check_grades()
    _check_size(len(records), options)
    noun, description = ("row", ONE_RESPONSE) if grades else ("pair", service.info.description)
    plan_one: Any = service.plan_grade if grades else service.plan

    def plan_each() -> list[Any]:
        rubric = rubric_text(body.rubric)

        def plan(row: dict[str, Any]) -> tuple[Pair, Plan[Any]]:
            pair = parse_pair(row, description)
            pair = replace(pair, rubric=pair.rubric or rubric)
            return pair, plan_one(pair, planned_with)

        return [attempt(plan, row) for row in mark_missing_prompts(record.row() for record in records)]

    def answer(record: Record, result: Any) -> dict[str, Any]:
        if not isinstance(result, InputError):
            return record.echo() | fields_of(result[0]) | result[1]
        kind = {"too_long": isinstance(result, OverlongError)} if grades else {}
        return record.echo() | {"error": str(result), **kind}

    plans = await asyncio.to_thread(plan_each)
    for index, plan in enumerate(plans):
        if isinstance(plan, InputError) and not body.partial:
            raise VLLMValidationError(f"{noun} {index}: {plan}", parameter=f"{noun}s.{index}")
    sound = [each for each in plans if not isinstance(each, InputError)]
    if explaining:
        results = await explaining.run(sound, options)
    else:
        results = [(result, {}) for result in await service.run([plan for _, plan in sound])]
    return await asyncio.to_thread(list, map(answer, records, for_sound_items(lambda _: results, plans)))


@router.post("/rank", response_model=RankResponse)
@with_cancellation
@load_aware_call
async def rank(body: RankRequest, raw_request: Request) -> Response:
    """A score for each response, and the comparisons that the scores come from."""
    service, options = service_of(raw_request), options_of(body).for_scores()

    def prepare() -> tuple[list[str], Ranking]:
        row = {"instruction": body.instruction, "rubric": body.rubric, **body.columns}
        texts = [response_text(each, f"response {index}") for index, each in enumerate(body.responses)]
        ranking = plan_ranking(row, texts, service.info.description, options, body.all_pairs)
        _check_size(ranking.most_pairs, options)
        ranking.check_later_rounds(lambda pair: caught(service.plan, pair, options))
        return texts, ranking

    texts, ranking = await asyncio.to_thread(prepare)
    names = ("response_a", "response_b") if isinstance(ranking, Tournament) else ("response_a",)

    def sides(pair: Pair) -> dict[str, int]:
        return {name: texts.index(getattr(pair, name)) for name in names}

    def plan(pair: Pair) -> Plan[Verdict]:
        if isinstance(made := attempt(service.plan, pair, options), InputError):
            raise InputError(f"responses {' and '.join(map(str, sides(pair).values()))}: {made}")
        return made

    async def read(pairs: list[Pair]) -> list[Verdict]:
        return await service.run(await asyncio.to_thread(list, map(plan, pairs)))

    verdicts = await aplay(ranking, read)

    def answer() -> dict[str, Any]:
        comparisons = [
            {"response_a": None, "response_b": None, **sides(pair), "verdict": fields_of(verdict)}
            for pair, verdict in zip(ranking.pairs, verdicts, strict=True)
        ]
        return {"scores": ranking.scores(verdicts), "comparisons": comparisons}

    return await json_response(await asyncio.to_thread(answer))


def _explaining_of(request: Request) -> ExplainingService:
    if (service := request.app.state.explaining_service) is None:
        raise InputError("`explain` needs an interpreter: start the server with `--interpreter FOLDER`")
    return service


def _check_size(num_pairs: int, options: JudgeOptions) -> None:
    """vLLM answers 400 to an `InputError`, as to any `ValueError`."""
    if num_pairs > MAX_PAIRS:
        raise InputError(f"this takes {num_pairs:,} comparisons; the limit is {MAX_PAIRS:,}")
    if options.trajectories and num_pairs * options.votes > MAX_TRAJECTORY_VOTES:
        raise InputError(f"with trajectories, pairs times votes may be {MAX_TRAJECTORY_VOTES:,} at most")
