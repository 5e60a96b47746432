# The commands are on PATH, as in the rabbitmq image.
FROM evenkeel-itest/base
COPY rabbitmq /opt/rabbitmq
ENV PATH=/opt/rabbitmq/bin:/usr/sbin:/usr/bin:/sbin:/bin
