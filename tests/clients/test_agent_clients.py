"""Agent frameworks with their default settings, and a real model that calls a tool."""

import asyncio

import pydantic
import pytest
from serving import serve, user

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTION = "What is the weather in Oslo?"
# The frameworks cache their HTTP clients, which are bound to one event loop.
run_coroutine = asyncio.new_event_loop().run_until_complete


class Capital(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def server():
    options = ["--context", 2048, "--temperature", 0, "--default-max-tokens", 80]
    with serve(MODEL, *options) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        patch.setenv("ANTHROPIC_BASE_URL", server.url)
        for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
            patch.setenv(name, "secret")
        yield server


@pytest.fixture
def get_weather(server):
    """Also checks that the model called it once."""
    cities = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return "Snow, -7 degrees"

    yield get_weather
    assert cities == ["Oslo"]


def test_smollm2_calls_only_when_needed_and_once_for_each_city(server):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    assert not server.chat("What is 2+2?", tools=tools).choices[0].message.tool_calls
    calls = server.gathered("What is the weather in Oslo and in Rome?", tools=tools).choices[0].message.tool_calls
    assert [call.function.arguments for call in calls] == ['{"city": "Oslo"}', '{"city": "Rome"}']


def test_openai_agents_with_a_tool(get_weather):
    from agents import Agent, Runner, function_tool

    async def run_agent():
        result = Runner.run_streamed(Agent("Assistant", tools=[function_tool(get_weather)]), QUESTION)
        assert [event async for event in result.stream_events()]
        return result.final_output

    assert "-7" in run_coroutine(run_agent())


def test_openai_agents_with_structured_output(server):
    from agents import Agent, Runner

    result = run_coroutine(Runner.run(Agent("Assistant", output_type=Capital), "What is the capital of France?"))
    assert result.final_output.city == "Paris"


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai_with_a_tool(get_weather, provider):
    from pydantic_ai import Agent

    assert "-7" in run_coroutine(Agent(f"{provider}:local", tools=[get_weather]).run(QUESTION)).output


def test_pydantic_ai_with_structured_output(server):
    from pydantic_ai import Agent

    assert (
        run_coroutine(Agent("openai:local", output_type=Capital).run("What is the capital of France?")).output.city
        == "Paris"
    )


def test_langchain_with_a_tool(get_weather):
    from langchain.agents import create_agent

    assert "-7" in create_agent("openai:local", [get_weather]).invoke({"messages": user(QUESTION)})["messages"][-1].text


def test_langchain_with_structured_output_and_a_burst(server):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="local")
    assert model.with_structured_output(Capital).invoke("What is the capital of France?").city == "Paris"
    answers = run_coroutine(model.abatch([f"Say {index}" for index in range(40)], max_tokens=2))
    assert [bool(answer.text) for answer in answers] == [True] * 40
    assert server.metric('responses_total{status="429"}') == 0


def test_anthropics_tool_runner(get_weather):
    import anthropic

    tools = [anthropic.beta_tool(get_weather)]
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model="local", max_tokens=80, tools=tools, messages=user(QUESTION)
    )
    assert "-7" in runner.until_done().content[0].text
