# The jars are where apache/kafka has them.
FROM evenkeel-itest/java
COPY jars /opt/kafka/libs
