# The GraphSAGE example, for the `trainer` profile of compose.yaml.
# The first two stages are those of Dockerfile, so that Docker compiles once for both images.

ARG RUST_IMAGE=rust:1-trixie
# It needs a glibc no older than RUST_IMAGE's.
ARG PYTHON_IMAGE=python:3.11-slim-trixie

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

FROM ${PYTHON_IMAGE}
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/client-py/requirements.txt

# These are gigabytes, so a change to the client does not install them again.
COPY client-py/requirements.txt /client-py/
RUN python3 -m pip install numpy pyarrow torch torch_geometric tqdm

COPY client-py /client-py
COPY --from=build /usr/local/lib/libhopfeed_python.so /client-py/src/hopfeed/_core.abi3.so
RUN echo /client-py/src > "$(python3 -c 'import site; print(site.getsitepackages()[0])')/hopfeed.pth"

USER 65532:65532
# torch asks for the user's name, and this one has no entry in /etc/passwd.
ENV USER=trainer HOME=/tmp PYTHONUNBUFFERED=1
ENTRYPOINT ["python3", "/client-py/examples/train_sage.py"]
