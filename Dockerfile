# docker build -t collabopt .
# docker run --rm collabopt demo
FROM python:3.11-slim AS build
RUN python -m venv /opt/collabopt
ENV PATH=/opt/collabopt/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
# The pins come first, so that a change to the source does not fetch torch again.
COPY requirements/demo.txt ./
RUN pip install --requirement demo.txt
COPY pyproject.toml README.md ./
COPY collabopt collabopt
RUN pip install --no-index --no-build-isolation .

FROM python:3.11-slim
RUN useradd --create-home --uid 1000 collabopt
COPY --from=build /opt/collabopt /opt/collabopt
ENV PATH=/opt/collabopt/bin:$PATH
USER 1000
WORKDIR /home/collabopt
# `collabopt bootstrap` listens here, and keeps its identity in the home folder.
EXPOSE 27182
ENTRYPOINT ["collabopt"]
CMD ["--help"]
