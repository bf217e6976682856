# From the repository's root: docker build -f deploy/Dockerfile -t popq .

FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends libclang-dev
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/src/target \
    --mount=type=cache,target=/usr/local/cargo/registry \
    scripts/dist && cp target/dist/popq /popq

# The binary needs this image's glibc, which must be no older than the one above.
# Its shell and tar are for `popq work` and for copying backups out.
FROM debian:bookworm-slim
RUN useradd --uid 10001 --user-group --no-create-home popq \
    && install -d -o popq -g popq -m 0700 /var/lib/popq
COPY --from=build /popq /usr/local/bin/popq
USER 10001:10001
ENV POPQ_DATA=/var/lib/popq/data \
    POPQ_PROFILE=/var/lib/popq/data/admin.toml \
    POPQ_LISTEN=0.0.0.0:7373
VOLUME /var/lib/popq
EXPOSE 7373/udp 7373/tcp 7374/tcp
ENTRYPOINT ["popq"]
CMD ["serve"]
