# The jars are under ROCKETMQ_HOME, as in apache/rocketmq.
FROM evenkeel-itest/java
ENV ROCKETMQ_HOME=/home/rocketmq/rocketmq
COPY jars $ROCKETMQ_HOME/lib
