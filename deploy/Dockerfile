# The server. From the repository's root: docker build --file deploy/Dockerfile --tag hopfeed .
# trainer.Dockerfile begins with the same two stages, so that Docker compiles once for both images.

ARG RUST_IMAGE=rust:1-trixie
# It needs libgcc and a glibc no older than RUST_IMAGE's, and no shell. Trixie is Debian 13.
ARG RUNTIME_IMAGE=gcr.io/distroless/cc-debian13

# The workspace with empty sources. It changes only when the manifests do.
FROM ${RUST_IMAGE} AS outline
WORKDIR /hopfeed
COPY Cargo.toml Cargo.lock ./
COPY src src
COPY client-py/core client-py/core
RUN find . -type f ! -name 'Cargo.*' ! -name lib.rs ! -name main.rs ! -name build.rs -delete \
    && find . -type d -empty -delete \
    && mkdir benches && touch benches/in_process.rs \
    && for file in $(find . -name '*.rs'); do echo 'fn main() {}' > "$file"; done

FROM ${RUST_IMAGE} AS build
WORKDIR /hopfeed
# The dependencies get a layer of their own, which a change to the source does not rebuild.
COPY --from=outline /hopfeed ./
RUN cargo build --locked --release --workspace
COPY proto proto
COPY src src
COPY client-py/core client-py/core
# COPY keeps the files' dates, by which cargo would take the empty sources' build to be up to date.
RUN find proto src client-py -type f -exec touch {} + \
    && cargo build --locked --release --workspace \
    && mv target/release/hopfeed /usr/local/bin/ \
    && mv target/release/libhopfeed_python.so /usr/local/lib/ \
    && rm -r target && mkdir /stores

FROM ${RUNTIME_IMAGE}
LABEL org.opencontainers.image.title="hopfeed" \
    org.opencontainers.image.description="Neighbourhood sampling for graph neural networks" \
    org.opencontainers.image.licenses="Apache-2.0"
COPY LICENSE /usr/share/doc/hopfeed/
COPY --from=build /usr/local/bin/hopfeed /usr/local/bin/
# A new volume that is mounted here takes this owner, so `hopfeed shard` can copy into it.
COPY --from=build --chown=65532:65532 /stores /stores
# By number, so that Kubernetes can tell that it is not root.
USER 65532:65532
ENV HOPFEED_LISTEN=0.0.0.0:8815 HOPFEED_HTTP=0.0.0.0:9815
EXPOSE 8815 9815
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s CMD ["hopfeed", "health"]
ENTRYPOINT ["hopfeed"]
CMD ["serve"]
