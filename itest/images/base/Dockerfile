FROM scratch
COPY root /
ENV LANG=C.UTF-8
