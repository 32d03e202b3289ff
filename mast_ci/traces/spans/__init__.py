"""Conversion of OpenTelemetry spans, and exports with a similar structure, to traces."""
