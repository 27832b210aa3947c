# Stand-ins for the images that cannot be pulled. stand_ins.py makes localhost/debian with debootstrap.
FROM localhost/debian:minimal AS python
# As in Python's own image, `python` and `pip` are in /usr/local/bin, and pip may install there.
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3-dev python3-venv \
    && python3 -m venv /usr/local
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin LANG=C.UTF-8

FROM localhost/debian:minimal AS prometheus
RUN apt-get update && apt-get install --yes --no-install-recommends prometheus wget \
    && install --directory --owner nobody /prometheus
USER nobody
ENTRYPOINT ["/usr/bin/prometheus"]
