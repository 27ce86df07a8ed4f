"""/tokenize, /detokenize and /tokenizer_info, with the field names of both vLLM and llama.cpp."""

from typing import Annotated

from pydantic import Field

from taut.serve.api.chat import ChatBody
from taut.serve.api.fields import ListOf, RequestBody
from taut.serve.api.writer import ApiContext, Json
from taut.serve.errors import ApiError
from taut.text import PromptEncoder


class TokenizeBody(RequestBody):
    prompt: str | None = None
    add_special_tokens: bool = True
    content: str | None = None
    add_special: bool = False


class DetokenizeBody(RequestBody):
    tokens: ListOf[Annotated[int, Field(ge=0)]]


def tokenize(content: Json, context: ApiContext) -> Json:
    preprocessor = context.preprocessor
    if "messages" in content:
        ids = preprocessor.tokenize(ChatBody.parse(content).to_generation_request(), context.api_key)
    else:
        body = TokenizeBody.parse(content)
        if (body.prompt is None) == (body.content is None):
            raise ApiError("give exactly one of 'prompt', 'content' and 'messages'", "prompt")
        text = body.prompt or body.content or ""
        adds_special_tokens = body.add_special if body.prompt is None else body.add_special_tokens
        preprocessor.check_text_length(len(text), preprocessor.tokenize_limit)
        ids = preprocessor.encoder.encode(text, preprocessor.tokenize_limit, add_special_tokens=adds_special_tokens)
    return {"tokens": list(ids), "count": len(ids), "max_model_len": preprocessor.model.context}


def detokenize(content: Json, context: ApiContext) -> Json:
    tokens, preprocessor = DetokenizeBody.parse(content).tokens, context.preprocessor
    if len(tokens) > preprocessor.tokenize_limit:
        raise ApiError(f"tokens has {len(tokens)} ids, and the limit is {preprocessor.tokenize_limit}", "tokens")
    if (largest := max(tokens, default=0)) >= preprocessor.model.vocab_size:
        raise ApiError(f"token id {largest} is outside the vocabulary of {preprocessor.model.vocab_size}", "tokens")
    text = preprocessor.encoder.tokenizer.decode(tokens, False)
    return {"prompt": text, "content": text}


def describe_tokenizer(encoder: PromptEncoder) -> Json:
    template = encoder.templates.get("default")
    return {**encoder.named_tokens, "chat_template": template and template.source}
