import java.nio.ByteBuffer;
import org.apache.rocketmq.client.consumer.DefaultMQPullConsumer;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.selector.SelectMessageQueueByHash;
import org.apache.rocketmq.common.compression.CompressionType;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageAccessor;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/** Sends orders to the first and third topics. Reads one message from the second, and sends it there again. */
public class Peer {
    public static void main(String[] args) throws Exception {
        DefaultMQProducer producer = new DefaultMQProducer("java-producer");
        producer.setSendMsgTimeout(60_000);
        producer.setMqClientApiTimeout(60_000);
        producer.start();
        CompressionType[] codecs = {CompressionType.ZLIB, CompressionType.LZ4, CompressionType.ZSTD};
        for (int step = 1; step <= 8; step++) {
            for (int order = 0; order < 12; order++) {
                String key = "order-" + order;
                // From step 5 on, bodies are large enough to be compressed.
                Message message = new Message(args[0], ByteBuffer.allocate(1000 * step).putLong(step).array());
                if (order % 2 == 0) {
                    MessageAccessor.putProperty(message, "__SHARDINGKEY", key);
                } else {
                    message.setKeys(key);
                }
                producer.setCompressType(codecs[order % 3]);
                System.out.println("sent: " + producer.send(message, new SelectMessageQueueByHash(), key).getMsgId());
            }
        }

        producer.send(new Message(args[2], "created".getBytes()), new SelectMessageQueueByHash(), "order-1");

        String retries = "%RETRY%late-" + args[0];
        Message again = new Message(retries, "again".getBytes());
        MessageAccessor.putProperty(again, "RETRY_TOPIC", args[0]);
        DefaultMQPullConsumer consumer = new DefaultMQPullConsumer("late-" + args[0]);
        consumer.setConsumerPullTimeoutMillis(60_000);
        consumer.setMqClientApiTimeout(60_000);
        consumer.start();
        MessageQueue queue = new MessageQueue(args[1], "broker-a", 0);
        MessageExt read = consumer.pullBlockIfNotFound(queue, "*", 0, 1).getMsgFoundList().get(0);
        System.out.printf("read: %s %s %s %s %s%n", "订单-1".equals(read.getProperty("__SHARDINGKEY")),
            read.getTags(), read.getKeys(), read.getUserProperty("colour"), new String(read.getBody()));
        producer.send(read, queue);
        producer.send(again, new MessageQueue(retries, "broker-a", 0));
        consumer.shutdown();
        producer.shutdown();
    }
}
