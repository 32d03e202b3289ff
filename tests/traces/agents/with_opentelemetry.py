"""Run the agent script in `sys.argv[1]` under the instrumentors named by the remaining arguments."""

import os
import runpy
import sys
from importlib.metadata import entry_points

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

provider = TracerProvider()
exporter = ConsoleSpanExporter(out=open(os.environ["MAST_TRACE"], "w"))
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)

provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
script, *instrumentors = sys.argv[1:]
for name in instrumentors:
    if name == "pydantic_ai":
        from pydantic_ai import Agent

        Agent.instrument_all()
    else:
        entry_points(group="openinference_instrumentor")[name].load()().instrument()
os.environ["MAST_TRACE"] += ".own"
runpy.run_path(script)
