"""Times a tool call for each way of declaring its input: `python -m benchmarks.tools`."""

import dataclasses
import gc
import platform
import time
import timeit
from typing import Annotated, Any, Literal

import anthropic
import anyio
import msgspec
import pydantic

from session_router import Call, Router
from session_router._handler_api.registry import get_routes
from session_router.testing import Simulator

CALL_COUNT = 50
ROUND_COUNT = 5
LINE_COUNTS = (3, 100)


@dataclasses.dataclass
class DataclassLine:
    sku: str
    quantity: Annotated[int, msgspec.Meta(ge=1)] = 1


@dataclasses.dataclass
class DataclassOrder:
    customer: str
    lines: list[DataclassLine]
    shipping: Literal["standard", "express"] = "standard"


class PydanticLine(pydantic.BaseModel):
    sku: str
    quantity: Annotated[int, pydantic.Field(ge=1)] = 1


class PydanticOrder(pydantic.BaseModel):
    customer: str
    lines: list[PydanticLine]
    shipping: Literal["standard", "express"] = "standard"


async def echo_dataclass(order: DataclassOrder) -> DataclassOrder:
    return order


async def echo_model(order: PydanticOrder) -> PydanticOrder:
    return order


async def echo_json(**input: object) -> object:
    return input["order"]


def build_routers() -> dict[str, Router]:
    routers = {name: Router() for name in ("Dataclass", "pydantic", "`input_schema=`", "`@beta_async_tool`")}
    sdk_tool = anthropic.beta_async_tool(echo_model)
    routers["Dataclass"].tool(echo_dataclass, name="echo")
    routers["pydantic"].tool(echo_model, name="echo")
    routers["`input_schema=`"].tool(echo_json, name="echo", input_schema=sdk_tool.input_schema)
    routers["`@beta_async_tool`"].tool(sdk_tool, name="echo")
    return routers


async def measure_calls(router: Router, input: dict[str, Any], call_count: int) -> float:
    """Return the CPU seconds for a call, including those of the simulator in this process."""

    async def run_agent(agent: Any) -> None:
        for _ in range(call_count):
            assert not (await agent.call("echo", input)).is_error

    async with (
        Simulator() as sim,
        sim.client(reads_per_minute=None) as client,
        router.attach(client, sim.session(run_agent).id, store=":memory:") as session,
    ):
        gc.collect()
        start_time = time.process_time()
        await session.run("Go")
        return (time.process_time() - start_time) / call_count


def measure_validation(router: Router, input: dict[str, Any], call_count: int) -> float:
    tool = get_routes(router).tools["echo"].tool
    call = Call(id="call", name="echo", input=input, kind="custom", thread_id="thread")
    return timeit.timeit(lambda: tool.parse_arguments(call), timer=time.process_time, number=call_count) / call_count


def main() -> None:
    routers = build_routers()
    print(f"Python {platform.python_version()}, pydantic {pydantic.VERSION}\n")
    print("| Input | Order lines | A call | Against a dataclass | Validation alone |\n|---|---|---|---|---|")
    for line_count in LINE_COUNTS:
        input = {"order": {"customer": "ada", "lines": [{"sku": f"A{n}", "quantity": 2} for n in range(line_count)]}}
        samples: dict[str, list[tuple[float, float]]] = {name: [] for name in routers}
        for _ in range(ROUND_COUNT):  # interleaved, so that load affects each row equally
            for name, router in routers.items():
                call_seconds = anyio.run(measure_calls, router, input, CALL_COUNT)
                samples[name].append((call_seconds, measure_validation(router, input, CALL_COUNT)))
        baseline_seconds = min(samples["Dataclass"])[0]
        for name, rounds in samples.items():
            call_seconds, validation_seconds = map(min, zip(*rounds, strict=True))
            print(
                f"| {name} | {line_count} | {call_seconds * 1e6:,.0f} µs | {call_seconds / baseline_seconds:.2f} "
                f"| {validation_seconds * 1e6:,.0f} µs |"
            )


if __name__ == "__main__":
    main()
