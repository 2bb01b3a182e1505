"""The benchmark harness. `benches/run` builds and installs what it needs, then starts it."""
