# From the repository's root: docker build --file examples/nightly/Dockerfile --tag rowferry .
FROM rust:1.100-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock README.md ./
COPY src src
COPY tests tests
COPY benches benches
RUN cargo install --locked --path . --root /out

FROM debian:bookworm-slim
COPY --from=build /out/bin/rowferry /usr/local/bin/
# Mount the job file's directory here. The ledger is kept in its state/.
WORKDIR /job
ENTRYPOINT ["rowferry"]
