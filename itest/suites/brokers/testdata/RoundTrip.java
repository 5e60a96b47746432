import org.apache.rocketmq.client.consumer.DefaultLitePullConsumer;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;

/** Sends args[1] to the topic args[0], and prints it as read back. */
public class RoundTrip {
    private static final int TIMEOUT_MS = 120_000;

    public static void main(String[] args) {
        try {
            run(args[0], args[1]);
        } catch (Exception e) {
            e.printStackTrace();
            System.exit(1);
        }
        System.exit(0); // the clients' threads would keep the JVM alive
    }

    private static void run(String topic, String body) throws Exception {
        DefaultMQProducer producer = new DefaultMQProducer("round-trip");
        producer.setMqClientApiTimeout(TIMEOUT_MS);
        producer.start();
        producer.send(new Message(topic, body.getBytes("UTF-8")), TIMEOUT_MS);

        DefaultLitePullConsumer consumer = new DefaultLitePullConsumer("round-trip");
        consumer.setMqClientApiTimeout(TIMEOUT_MS);
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.start();
        consumer.assign(consumer.fetchMessageQueues(topic));
        MessageExt read = consumer.poll(TIMEOUT_MS).get(0);
        System.out.println(read.getBrokerName() + ": " + new String(read.getBody(), "UTF-8"));
    }
}
