// Text from the model, the server or the user is only ever inserted as text nodes.

const elements = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));
const FOLLOW_MARGIN_PIXELS = 48;
let history = [];
let abortController = null;

function appendElement(parent, tagName, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tagName), properties));
}

function showError(message) {
  elements.error.textContent = message;
  elements.error.hidden = !message;
}

async function fetchApi(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (elements.key.value) headers.Authorization = `Bearer ${elements.key.value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    elements.key.hidden = false;
    throw new Error("Enter this server's API key above.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

async function loadModelInfo() {
  try {
    const [model] = (await (await fetchApi("v1/models")).json()).data;
    elements.model.textContent = model.id;
    elements.attach.hidden = !model.takes_images;
    showError("");
  } catch (error) {
    showError(error.message);
  }
}

async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let buffer = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const events = (buffer + value).split("\n\n");
    buffer = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function createAnswerView() {
  const article = appendElement(elements.messages, "article", { className: "assistant" });
  const details = appendElement(article, "details", { hidden: true });
  appendElement(details, "summary", { textContent: "Reasoning" });
  return {
    article,
    details,
    reasoning: appendElement(details, "div", { className: "reasoning" }),
    content: appendElement(article, "div", { className: "content" }),
    status: appendElement(article, "div", { className: "status", textContent: "…" }),
  };
}

async function streamAnswer(messages, view, signal) {
  const body = JSON.stringify({ messages, stream: true, stream_options: { include_usage: true } });
  let isTruncated = false;
  for await (const chunk of readChunks(await fetchApi("v1/chat/completions", { method: "POST", body, signal }))) {
    const log = elements.messages;
    const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_MARGIN_PIXELS;
    const { delta = {}, finish_reason: finishReason } = chunk.choices[0] ?? {};
    isTruncated ||= finishReason === "length";
    if (delta.reasoning_content) {
      view.details.hidden = false;
      view.reasoning.append(delta.reasoning_content);
    }
    if (delta.content) view.content.append(delta.content);
    if (chunk.usage) {
      const rate = `${chunk.timings.predicted_per_second.toFixed(1)} tokens/s`;
      const parts = [`${chunk.usage.completion_tokens} tokens`, rate, ...(isTruncated ? ["cut at the token limit"] : [])];
      view.status.textContent = parts.join(" · ");
    }
    if (isFollowing) log.scrollTop = log.scrollHeight;
  }
}

function setAbortController(controller) {
  abortController = controller;
  elements.send.hidden = Boolean(controller);
  elements.stop.hidden = !controller;
}

async function sendMessage() {
  const text = elements.prompt.value;
  const urls = [...elements.attachments.children].map((image) => image.src);
  if (abortController || !(text.trim() || urls.length)) return;
  const imageParts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: [...imageParts, { type: "text", text }] };
  const questionView = appendElement(elements.messages, "article", { className: "user" });
  for (const src of urls) appendElement(questionView, "img", { src, alt: "Attached image" });
  appendElement(questionView, "div", { className: "content", textContent: text });
  const view = createAnswerView();
  elements.messages.scrollTop = elements.messages.scrollHeight;
  elements.prompt.value = "";
  elements.attachments.replaceChildren();
  showError("");

  const conversation = history; // "New chat" replaces `history` during an answer.
  setAbortController(new AbortController());
  try {
    await streamAnswer([...conversation, question], view, abortController.signal);
  } catch (error) {
    if (error.name !== "AbortError") {
      // The question returns to the form, so that it can be corrected.
      questionView.remove();
      view.article.remove();
      elements.prompt.value ||= text;
      urls.forEach(addAttachment);
      showError(error.message);
      return;
    }
    view.status.textContent = "Stopped";
  } finally {
    setAbortController(null);
  }
  conversation.push(question, { role: "assistant", content: view.content.textContent });
}

function addAttachment(src) {
  const image = appendElement(elements.attachments, "img", { src, alt: "Attached image", title: "Click to remove" });
  image.addEventListener("click", () => image.remove());
}

function attachFiles(files) {
  for (const file of files) {
    const reader = new FileReader();
    reader.addEventListener("load", () => addAttachment(reader.result));
    reader.readAsDataURL(file);
  }
}

elements.form.addEventListener("submit", (event) => {
  event.preventDefault();
  sendMessage();
});
elements.prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  sendMessage();
});
elements.prompt.addEventListener("paste", (event) => {
  if (!elements.attach.hidden) attachFiles([...event.clipboardData.files].filter(({ type }) => type.startsWith("image/")));
});
elements.attach.addEventListener("click", () => elements.files.click());
elements.files.addEventListener("change", () => {
  attachFiles([...elements.files.files]);
  elements.files.value = "";
});
elements.stop.addEventListener("click", () => abortController?.abort());
elements.clear.addEventListener("click", () => {
  abortController?.abort();
  history = [];
  elements.messages.replaceChildren();
  showError("");
});
elements.key.addEventListener("change", loadModelInfo);
loadModelInfo();
