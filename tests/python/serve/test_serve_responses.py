"""/v1/responses, through OpenAI's client."""

import json
from typing import Literal

import pydantic
import pytest
from serving import image_part, openai, user

from reasoning_checkpoint import ARGUMENTS, CONTENT, REASONING, WEATHER_SCHEMA
from taut.serve.api.response_store import ResponseStore, StoredResponse
from taut.serve.errors import ApiError
from vision_checkpoints import data_url, picture

TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER_SCHEMA, "strict": False}]


@pytest.fixture(params=["whole", "streamed"])
def create_response(request, reasoning_server):
    def send_request(items, **options):
        responses = reasoning_server.client.responses
        if request.param == "whole":
            return responses.create(model="any", input=items, **options)
        with responses.stream(model="any", input=items, **options) as stream:
            return list(stream)[-1].response

    return send_request


def test_reasoning_and_text(create_response):
    response = create_response("1", instructions="Hi")
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert (response.output[0].content[0].text, response.output_text) == (REASONING, CONTENT)
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (3, 7, 4)
    assert [item.type for item in create_response("1", reasoning={"effort": "none"}).output] == ["message"]
    truncated = create_response("1", max_output_tokens=5)
    assert (truncated.status, truncated.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_call_and_its_output(create_response):
    response = create_response("2", tools=TOOLS)
    message, call = response.output
    assert (message.content[0].text, call.name, call.arguments) == ("Sure.", "weather", ARGUMENTS)
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "1"}
    history = [item.model_dump(exclude_none=True, warnings=False) for item in response.output]
    explicit = create_response([*user("2"), *history, output])
    stored = create_response([output], previous_response_id=response.id)
    assert explicit.usage.input_tokens == stored.usage.input_tokens == len("2Oslo") + 1 + len("1")
    forced = create_response("1", tools=TOOLS, tool_choice={"type": "function", "name": "weather"})
    assert [item.type for item in forced.output] == ["reasoning", "function_call"]


def test_events_match_the_clients_types_and_the_final_response(reasoning_server):
    adapter = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    for prompt, texts in (("1", [REASONING, CONTENT]), ("2", ["Sure.", ARGUMENTS])):
        lines = reasoning_server.post({"input": prompt, "tools": TOOLS, "stream": True}, "/v1/responses").text.split(
            "\n"
        )
        events = [adapter.validate_python(json.loads(line[6:])) for line in lines if line.startswith("data: ")]
        assert [f"event: {event.type}" for event in events] == [line for line in lines if line.startswith("event")]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        deltas = [event for event in events if event.type.endswith(".delta")]
        output = events[-1].response.output
        assert ["".join(event.delta for event in deltas if event.item_id == item.id) for item in output] == texts
        assert [event.item for event in events if event.type == "response.output_item.done"] == output


def test_structured_output(reasoning_server):
    model = pydantic.create_model("Answer", city=(Literal["Oslo"], ...))
    assert (
        reasoning_server.client.responses.parse(model="any", input="1", text_format=model).output_parsed.city == "Oslo"
    )


def test_images_are_those_of_chat(seer):
    url = data_url(picture(56, 84))
    items = user([{"type": "input_image", "image_url": url, "detail": "auto"}])
    response = seer.client.responses.create(model="any", input=items, max_output_tokens=8)
    answer = seer.chat(user([image_part(url)]), max_tokens=8)
    assert (response.output_text, response.usage.input_tokens) == (
        answer.choices[0].message.content,
        answer.usage.prompt_tokens,
    )


def test_stored_responses_belong_to_their_key(reasoning_server):
    responses = reasoning_server.client.responses
    stored, unstored = (responses.create(model="any", input="1", store=store) for store in (True, False))
    assert responses.retrieve(stored.id) == stored
    with pytest.raises(openai.NotFoundError):
        reasoning_server.client.with_options(api_key="other").responses.retrieve(stored.id)
    responses.delete(stored.id)
    for response in (stored, unstored):
        with pytest.raises(openai.NotFoundError, match="unknown or was evicted"):
            responses.create(model="any", input="1", previous_response_id=response.id)


@pytest.mark.parametrize("limits", [{"max_responses": 2}, {"capacity_bytes": 8}])
def test_the_store_evicts_the_least_recently_used(limits):
    store, entry = ResponseStore(**limits), StoredResponse(b"[]", b"{}")
    for response_id in "abc":
        store.add(None, response_id, entry)
        assert store.get(None, "a") == entry
    with pytest.raises(ApiError, match="evicted"):
        store.get(None, "b")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tools": [{"type": "web_search"}]}, "'web_search' is not supported"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search' is not supported"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": user([{"type": "input_image", "image_url": "photo.png"}])}, "must be a data: URL"),
        ({"input": []}, "must not be empty"),
        ({"background": True}, "background"),
        ({"conversation": "a"}, "'conversation' is not supported"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs 'schema'"),
    ],
)
def test_bad_requests(reasoning_server, change, message):
    with pytest.raises(openai.BadRequestError, match=message):
        reasoning_server.client.responses.create(model="any", input="1", extra_body=change)


def test_a_failure_while_streaming(reciter):
    with pytest.raises(openai.APIError, match="finite"):
        list(reciter.client.responses.create(model="any", input="3", stream=True))
