"""Make the sample traces in tests/importers/traces with the makers' own SDKs.

One agent plays one episode against a scripted model. The model and the collector listen on the loopback address, and
every exporter points there. The SDKs are no dependency of Agent-R, so run this in a throwaway environment:

    pip install langfuse langsmith openai langchain-openai opentelemetry-exporter-otlp-proto-http \
        openinference-instrumentation-openai opentelemetry-instrumentation-openai-v2 \
        opentelemetry-util-genai==0.4b0
    python scripts/make_traces.py
"""

import base64
import gzip
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

OUT = Path(__file__).resolve().parent.parent / "tests/importers/traces"
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
TOOLS = [{"type": "function", "function": {"name": "stock", "description": "Count an item.", "parameters": PARAMETERS}}]
OPENING = [{"role": "system", "content": "You help at a bakery."}, {"role": "user", "content": "Is rye bread left?"}]
# What the SDKs say of the machine that ran them.
SCRUBBED = {"runtime", "serialized", "events", "stacktrace", "revision_id"}
received = []


def scripted_reply(messages):
    """Misspell the item, correct it, and answer."""
    step = sum(message["role"] == "tool" for message in messages)
    if step == 2:
        return {"role": "assistant", "content": "Three loaves are left."}
    function = {"name": "stock", "arguments": json.dumps({"item": ("rye bred", "rye bread")[step]})}
    call = {"id": f"call_{step}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


class Server(BaseHTTPRequestHandler):
    """The model and the collector."""

    def do_GET(self):
        self.answer({})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        if not self.path.endswith("/chat/completions"):
            received.append((self.path, body))
            return self.answer({})
        message = scripted_reply(json.loads(body)["messages"])
        choice = {"index": 0, "message": message, "finish_reason": "stop" if message["content"] else "tool_calls"}
        usage = {"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 12}
        head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "scripted"}
        return self.answer(head | {"choices": [choice], "usage": usage})

    do_PATCH = do_POST

    def answer(self, value):
        body = json.dumps(value).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def stock(item):
    if item != "rye bread":
        raise LookupError("no such item")
    return "3"


def play(client, tool=stock):
    """The failed call's result does not read like an error, so only the tool's own span shows that it failed."""
    messages = list(OPENING)
    while True:
        reply = client.chat.completions.create(model="scripted", messages=messages, tools=TOOLS).choices[0].message
        messages.append(reply.model_dump(exclude_none=True))
        if not reply.tool_calls:
            return reply.content
        for call in reply.tool_calls:
            try:
                result = tool(**json.loads(call.function.arguments))
            except LookupError:
                result = "Try another name."
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def tracer_provider(console=False):
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SimpleSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{os.environ['LOOPBACK']}/v1/traces")))
    if console:
        provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
    return provider


def genai():
    from openai import OpenAI
    from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor

    provider = tracer_provider(console=True)
    OpenAIInstrumentor().instrument(tracer_provider=provider)
    tracer = provider.get_tracer("bakery")

    def tool(item):
        attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "stock"}
        with tracer.start_as_current_span("execute_tool stock", attributes=attributes):
            return stock(item)

    with tracer.start_as_current_span("agent", attributes={"task_id": "rye", "reward": 1}):
        play(OpenAI(), tool)
    provider.shutdown()


def openinference():
    from openai import OpenAI
    from openinference.instrumentation import OITracer, TraceConfig, using_metadata
    from openinference.instrumentation.openai import OpenAIInstrumentor

    provider = tracer_provider()
    OpenAIInstrumentor().instrument(tracer_provider=provider)
    tracer = OITracer(provider.get_tracer("bakery"), TraceConfig())
    with using_metadata({"task_id": "rye", "reward": 1}):
        tracer.agent(name="agent")(lambda: play(OpenAI(), tracer.tool(stock)))()
    provider.shutdown()


def langfuse():
    from langfuse import get_client, observe
    from langfuse.openai import OpenAI

    @observe(name="agent")
    def agent():
        get_client().update_current_span(metadata={"task_id": "rye", "reward": 1})
        return play(OpenAI(), observe(as_type="tool")(stock))

    agent()
    get_client().shutdown()


def langsmith():
    from langsmith import Client, traceable
    from langsmith.wrappers import wrap_openai
    from openai import OpenAI

    client = Client(auto_batch_tracing=False)

    @traceable(client=client, metadata={"task_id": "rye", "reward": 1})
    def agent():
        return play(wrap_openai(OpenAI()), traceable(run_type="tool")(stock))

    agent()


def langsmith_langchain():
    from langchain_core.runnables import RunnableLambda
    from langchain_core.tools import StructuredTool
    from langchain_core.tracers import LangChainTracer
    from langchain_openai import ChatOpenAI
    from langsmith import Client

    model, tool = ChatOpenAI(model="scripted").bind_tools(TOOLS), StructuredTool.from_function(stock, description="-")

    def agent(messages):
        while (reply := model.invoke(messages)).tool_calls:
            (call,) = reply.tool_calls
            try:
                result = tool.invoke(call)
            except LookupError:
                result = {"role": "tool", "tool_call_id": call["id"], "content": "Try another name."}
            messages = [*messages, reply, result]

    tracer = LangChainTracer(client=Client(auto_batch_tracing=False))
    RunnableLambda(agent).invoke(OPENING, {"callbacks": [tracer], "metadata": {"task_id": "rye", "reward": 1}})
    tracer.wait_for_futures()


def as_otlp_json(body):
    """Write an export as the collector's file exporter does: OTLP's JSON, in which ids are hexadecimal."""
    from google.protobuf.json_format import MessageToDict
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    export = MessageToDict(ExportTraceServiceRequest.FromString(body), use_integers_for_enums=True)
    for resource in export["resourceSpans"]:
        for span in (span for scope in resource["scopeSpans"] for span in scope["spans"]):
            for key in {"traceId", "spanId", "parentSpanId"} & span.keys():
                span[key] = base64.b64decode(span[key]).hex()
    return export


def as_runs(bodies):
    """Join each run's start and end, which LangSmith's client sends apart."""
    runs = {}
    for fields in map(json.loads, bodies):
        runs.setdefault(fields["id"], {}).update({key: value for key, value in fields.items() if value is not None})
    return list(runs.values())


def scrubbed(value):
    if isinstance(value, dict):
        return {key: scrubbed(item) for key, item in value.items() if key not in SCRUBBED}
    if isinstance(value, list):
        return list(map(scrubbed, value))
    if isinstance(value, str):
        return re.sub(r"(?s)\s*Traceback \(most recent.*", "", value)
    return value


def save(name, rows):
    (OUT / f"{name}.jsonl").write_text("".join(f"{json.dumps(scrubbed(row))}\n" for row in rows))


def main():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Server)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    environment = {
        **dict.fromkeys(
            ("LOOPBACK", "OPENAI_BASE_URL", "LANGFUSE_BASE_URL", "LANGFUSE_HOST", "LANGSMITH_ENDPOINT"), url
        ),
        **dict.fromkeys(("OPENAI_API_KEY", "LANGFUSE_PUBLIC_KEY", "LANGFUSE_SECRET_KEY", "LANGSMITH_API_KEY"), "none"),
        "OTEL_EXPORTER_OTLP_ENDPOINT": url,
        "OTEL_SEMCONV_STABILITY_OPT_IN": "gen_ai_latest_experimental",
        "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "SPAN_ONLY",
    }
    for name in ("genai", "openinference", "langfuse", "langsmith", "langsmith_langchain"):
        received.clear()
        own = environment | {"LANGSMITH_TRACING": str(name == "langsmith").lower()}
        command = [sys.executable, __file__, name]  # a process for each, since the SDKs patch the client for good
        printed = subprocess.run(command, env=own, check=True, stdout=subprocess.PIPE, text=True).stdout
        if name.startswith("langsmith"):
            save(name, as_runs(body for path, body in received if path.startswith("/runs")))
        else:
            save(name, [as_otlp_json(body) for path, body in received if path.endswith("/v1/traces")])
        if printed:
            save(f"{name}_console", json.loads("[" + printed.replace("}\n{", "},{") + "]"))


if __name__ == "__main__":
    globals()[sys.argv[1] if sys.argv[1:] else "main"]()
