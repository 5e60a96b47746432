import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueConsistentHash;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;

/** A stock consumer whose group and topic are args[0], under the strategy args[1]. It prints a line for each message. */
public class Member {
    public static void main(String[] args) throws Exception {
        String group = args[0];
        DefaultMQPushConsumer consumer = new DefaultMQPushConsumer(group);
        consumer.setInstanceName("java");
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.setAllocateMessageQueueStrategy(
            args[1].equals("average") ? new AllocateMessageQueueAveragely() : new AllocateMessageQueueConsistentHash());
        consumer.subscribe(group, "*");
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            var queue = context.getMessageQueue();
            messages.forEach(m -> System.out.println(new String(m.getBody()) + " " + queue.getBrokerName() + " " + queue.getQueueId()));
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        consumer.start();
        Thread.currentThread().join();
    }
}
