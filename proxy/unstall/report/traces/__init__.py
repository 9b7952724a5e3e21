"""OpenTelemetry traces. Only `startup` may be imported without the `otel` extra."""
