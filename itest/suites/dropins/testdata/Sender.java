import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.selector.SelectMessageQueueByHash;
import org.apache.rocketmq.common.message.Message;

/** Sends keys order-0 to order-(args[1] - 1) to the topic args[0] with the stock hash selector, and prints where each went. */
public class Sender {
    public static void main(String[] args) throws Exception {
        DefaultMQProducer producer = new DefaultMQProducer("sender");
        producer.setSendMsgTimeout(60_000);
        producer.setMqClientApiTimeout(60_000);
        producer.start();
        for (int i = 0; i < Integer.parseInt(args[1]); i++) {
            String key = "order-" + i;
            var queue = producer.send(new Message(args[0], key.getBytes()), new SelectMessageQueueByHash(), key).getMessageQueue();
            System.out.println(key + " " + queue.getBrokerName() + " " + queue.getQueueId());
        }
        producer.shutdown();
        System.exit(0);
    }
}
