# From the checkout:  docker build -f deploy/Dockerfile -t ringserve .
# From a bundle:      add --build-context bundle=dist/ringserve-bundle --network none
ARG BUILD_IMAGE=python:3.11-bookworm
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BUILD_IMAGE} AS build
ARG EXTRAS=""
WORKDIR /src
COPY .gitignore CMakeLists.txt LICENSE README.md constraints.txt pyproject.toml ./
COPY csrc csrc
COPY src src
COPY deploy deploy
RUN PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt \
    python3 -m deploy.bundle.build --extras "$EXTRAS" --out /bundle

FROM scratch AS bundle
COPY --from=build /bundle /

FROM ${BASE_IMAGE}
RUN --mount=type=bind,from=bundle,target=/bundle \
    sh /bundle/install.sh /opt/ringserve && cp /bundle/sbom.cdx.json /opt/ringserve/
ENV PATH=/opt/ringserve/bin:$PATH HF_HUB_OFFLINE=1
USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["ringserve", "serve", "--host", "0.0.0.0"]
CMD ["/model"]
